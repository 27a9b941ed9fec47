from pathlib import Path
from typing import Annotated

import typer

from poll_pipeline.cli.options import AsJson, RuleOptions, SettingOptions, TargetOptions, grouped


@grouped
def check(
    where: TargetOptions,
    how: SettingOptions,
    rules: RuleOptions,
    as_json: AsJson = False,
    state_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where history is kept. [default: ~/.local/state/poll-pipeline]"),
    ] = None,
) -> None:
    """Give one verdict and its exit code, keeping history between calls."""
    from poll_pipeline.terminal.display import display
    from poll_pipeline.verdict import worst
    from poll_pipeline.watching.checking import check_targets

    judgements = check_targets(
        where.target(), how.settings(command="check", state_dir=state_dir, **rules.flags())
    )
    if judgements:
        with display(as_json=as_json) as show:
            for judged in judgements:
                show(judged.number, judged.verdict, judged.settings)
    raise typer.Exit(worst(judged.verdict for judged in judgements).exit_code)
