"""A decision and its verdict in plain words, for the person who reads the job's output. Pure."""

import io

from poll_pipeline.model.stacks import MAX_FRAMES
from poll_pipeline.util.formatting import printable
from poll_pipeline.verdict import Confidence, FailureKind, Stack, Status, Verdict

_HEADLINES = {
    Status.TRANSFER_WEDGED: "has a wedged transfer",
    Status.STALLED: "has stalled",
    Status.DEAD: "has died",
}
# Wide enough that no sentence is wrapped, and no path cut.
_WIDTH = 1000


def report(message: str, verdict: Verdict | None) -> str:
    """Whole lines, each marked as ours. Names from the job cannot start a line or steer a terminal."""
    lines = _describe(verdict) if verdict else []
    if not any(message in line for line in lines):
        lines.append(message)
    return "".join(f"poll-pipeline: {printable(line)}\n" for line in lines if line)


def explains_death(verdict: Verdict) -> bool:
    """Whether it says more than the exit code, which the caller gets anyway."""
    failure = verdict.failure
    return failure is not None and (
        failure.kind is not FailureKind.UNKNOWN or failure.error is not None or failure.rank is not None
    )


def _describe(verdict: Verdict) -> list[str]:
    if verdict.status not in _HEADLINES:
        return []
    sure = "" if verdict.status is Status.DEAD else f", {verdict.confidence} confidence"
    step = "" if verdict.step is None or verdict.status is Status.DEAD else f" at step {verdict.step:,}"
    lines = [
        f"{verdict.time:%Y-%m-%dT%H:%M:%SZ} The job {_HEADLINES[verdict.status]}{step} "
        f"({verdict.reason}{sure}). {verdict.summary}"
    ]
    if verdict.failure and verdict.failure.summary not in verdict.summary:
        lines.append(f"Earlier: {verdict.failure.summary}")
    stacks = _stack_lines(verdict.evidence.stacks)
    # The summary often ends with the first stack's own sentence.
    lines += stacks[1:] if stacks and lines[-1].endswith(stacks[0]) else stacks
    if verdict.confidence is Confidence.LOW:
        lines += [
            f"Blind to {blind.signal}: {blind.why}.{blind.mend and f' To fix that, {blind.mend}.'}"
            for blind in verdict.evidence.blind
        ]
    return [*lines, verdict.remedy.text] if verdict.remedy else lines


def _stack_lines(stacks: tuple[Stack, ...]) -> list[str]:
    from rich.console import Console

    from poll_pipeline.terminal.stacks import render_stacks

    text = io.StringIO()
    Console(file=text, width=_WIDTH, color_system=None).print(render_stacks(stacks, MAX_FRAMES))
    return [line.rstrip() for line in text.getvalue().splitlines()]
