"""What the user asked of `run`, and whether that allows acting on a verdict."""

from dataclasses import dataclass
from pathlib import Path

from poll_pipeline.durations import describe_duration
from poll_pipeline.recovery.decisions import Reason
from poll_pipeline.recovery.ladder import Ladder
from poll_pipeline.verdict import Confidence, Status, Verdict


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    recover: bool
    dry_run: bool
    ladder: Ladder | None
    low_confidence_after: float | None
    grace: float
    decisions: Path | None
    evidence_dir: Path | None
    termination_log: Path | None

    def refusal(self, stall: Verdict) -> tuple[str, str] | None:
        """The reason and the sentence for leaving a stalled job alone, or None to act."""
        if not self.recover:
            return "recovery-off", "It is left alone, since --recover was not given."
        if stall.status is not Status.TRANSFER_WEDGED:
            return "not-a-wedge", "It is left alone, since a replay is the remedy only for a wedged transfer."
        if stall.confidence is Confidence.HIGH:
            return None
        if self.low_confidence_after is None:
            return Reason.LOW_CONFIDENCE, "It is left alone, since --low-confidence-after was not given."
        if (stall.time - stall.since).total_seconds() < self.low_confidence_after:
            wait = describe_duration(self.low_confidence_after)
            return Reason.LOW_CONFIDENCE_WAIT, f"It is left alone until the verdict has stood for {wait}."
        return None
