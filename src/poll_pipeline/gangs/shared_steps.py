"""Often one pod logs the steps for a whole gang: its first rank, or its launcher. They count for all its pods."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from poll_pipeline.gangs.terms import has_advisory
from poll_pipeline.verdict import Verdict


def with_steps_shared(verdicts: Mapping[str, Verdict]) -> Mapping[str, Verdict]:
    """Settles the ranks of each member that lacked only the steps which another member logs."""
    counting = [verdict for verdict in verdicts.values() if verdict.step is not None]
    states = {_state_of_steps(verdict) for verdict in counting}
    if not states - {None}:
        return verdicts
    silent_for = seconds_since_step(counting) or 0.0

    def shared(verdict: Verdict) -> Verdict:
        ranks, last_line = verdict.evidence.ranks, verdict.evidence.logs.age_seconds
        if ranks is None or ranks.settled_if is None:
            return verdict
        # A line of its own since the last step may have announced a pause.
        may_pause = verdict.step is None and last_line is not None and last_line < silent_for
        if ranks.settled_if == "overdue" and (states != {"overdue"} or may_pause):
            return verdict
        settled = replace(ranks, state="stuck" if ranks.state == "other" else ranks.state, settled=True)
        return replace(verdict, evidence=replace(verdict.evidence, ranks=settled))

    return {key: shared(verdict) for key, verdict in verdicts.items()}


def seconds_since_step(verdicts: Collection[Verdict]) -> float | None:
    """Since the latest step that any of them logged."""
    ages = (v.time - v.progress.last_step for v in verdicts if v.progress and v.progress.last_step)
    return min((age.total_seconds() for age in ages), default=None)


def _state_of_steps(verdict: Verdict) -> str | None:
    ranks = verdict.evidence.ranks
    return (ranks and ranks.steps) or ("stopped" if has_advisory(verdict, "step-overdue") else None)
