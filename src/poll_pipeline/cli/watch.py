from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from poll_pipeline.cli.options import AsJson, SettingOptions, TargetOptions, grouped


@grouped
def watch(
    where: TargetOptions,
    how: SettingOptions,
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
    from poll_pipeline.recording import Recorder
    from poll_pipeline.sinks.display import display
    from poll_pipeline.sources.targets import open_targets
    from poll_pipeline.verdict import STALLS, Status
    from poll_pipeline.watcher import Watcher

    settings = how.settings()
    targets = open_targets(where.target(), settings, endless=keep_watching)
    with ExitStack() as stack:
        # A replay with other thresholds may need the detail of a tick that was busy by these.
        watcher = stack.enter_context(Watcher(targets, settings, always_detail=record is not None))
        recorder = stack.enter_context(Recorder(record)) if record else None
        show = stack.enter_context(display(as_json=as_json))
        for judged in watcher.run():
            if recorder:
                recorder.record(judged.number, judged.sample, judged.settings)
            show(judged.number, judged.verdict, judged.settings, ended=judged.last)
            if exit_on_stall and judged.verdict.status in STALLS:
                raise typer.Exit(judged.verdict.status.exit_code)
    raise typer.Exit((watcher.outcome or Status.UNKNOWN).exit_code)
