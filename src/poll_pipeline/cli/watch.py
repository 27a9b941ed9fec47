import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from poll_pipeline.cli.options import AsJson, RuleOptions, SettingOptions, TargetOptions, grouped

_log = logging.getLogger(__name__)


@grouped
def watch(
    where: TargetOptions,
    how: SettingOptions,
    rules: RuleOptions,
    as_json: AsJson = False,
    exit_on_stall: Annotated[bool, typer.Option("--exit-on-stall", help="End at the first stall.")] = False,
    keep_watching: Annotated[
        bool, typer.Option("--keep-watching", help="When all have ended, wait for new pods or a relaunch.")
    ] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append the samples to a recording.")
    ] = None,
) -> None:
    """Follow pods or processes live, until they end."""
    from poll_pipeline.publishing.announcer import Announcer
    from poll_pipeline.sources.targets.choose import open_targets
    from poll_pipeline.terminal.display import display
    from poll_pipeline.verdict import STALLS, Status
    from poll_pipeline.watching.recording import Recorder
    from poll_pipeline.watching.watcher import Watcher

    settings = how.settings(command="watch", **rules.flags())
    if keep_watching and where.pid:
        _log.warning("--keep-watching cannot follow a --pid to a relaunch; use --pid-file or --match")
    targets = open_targets(where.target(), settings, endless=keep_watching)
    first_stall: Status | None = None
    with ExitStack() as stack:
        announcer = Announcer(settings)
        stack.callback(announcer.close)
        # A replay with other thresholds may need the detail of a tick that was busy by these.
        watcher = stack.enter_context(
            Watcher(targets, settings, always_detail=record is not None, judge_gangs=True)
        )
        recorder = stack.enter_context(Recorder(record)) if record else None
        show = stack.enter_context(display(as_json=as_json))
        for judged in watcher.run():
            if recorder and not judged.repeated:
                recorder.record(judged.number, judged.sample, judged.settings, judged.gang_tick)
            announcer.tell(judged.verdict)
            show(judged.number, judged.verdict, judged.settings, ended=judged.last)
            if exit_on_stall and judged.verdict.status in STALLS:
                if judged.gang_tick is None:
                    raise typer.Exit(judged.verdict.status.exit_code)
                # The rest of the gang is still to be shown, and its culprit came first.
                watcher.outcome = first_stall = first_stall or judged.verdict.status
    raise typer.Exit((watcher.outcome or Status.UNKNOWN).exit_code)
