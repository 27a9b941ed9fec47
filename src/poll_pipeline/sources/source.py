"""What the watcher asks of anything that it can watch."""

from collections.abc import Sequence
from typing import Protocol

from poll_pipeline.sample import Sample, Unreadable
from poll_pipeline.settings import Settings
from poll_pipeline.sources.cursor import Cursor
from poll_pipeline.verdict import Status, Verdict


class Source(Protocol):
    """One workload."""

    # Names the workload across runs, for its stored state. Empty if there is nothing to store.
    key: str
    # May be replaced with a stored one before the first sample.
    cursor: Cursor

    @property
    def settings(self) -> Settings:
        """As they apply to this workload now."""

    def sample(self, detail_due: float, patience: float) -> Sample | None:
        """See `Collector.collect`. A failure to read is a sample too. None withdraws the source."""

    def failed_sample(self, problem: Unreadable) -> Sample:
        """The sample for a tick on which `sample` itself did not return."""

    def is_over(self, verdict: Verdict) -> bool:
        """Whether this verdict on the latest sample is the workload's last."""

    def close(self) -> None: ...


class Targets(Protocol):
    """The workloads that a command was pointed at, which may come and go."""

    def arrivals(self) -> Sequence[Source]:
        """Start a tick, and return the sources that are new."""

    def outcome(self, last_verdicts: Sequence[Verdict]) -> Status | None:
        """Called while no workload is left. The status to end with, or None if more may come."""

    def close(self) -> None: ...
