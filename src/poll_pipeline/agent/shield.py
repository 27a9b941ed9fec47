"""Keeps a fault in the probing of one pod from reaching the others."""

import logging
from collections.abc import Sequence

from poll_pipeline.pod import Pod
from poll_pipeline.sample import Sample, Unreadable
from poll_pipeline.settings import Settings
from poll_pipeline.sources.cursor import Cursor
from poll_pipeline.sources.pod_source import PodSource
from poll_pipeline.sources.source import Source, Targets
from poll_pipeline.verdict import Verdict

_log = logging.getLogger(__name__)


class ShieldedSource:
    """A source whose unforeseen errors are failed samples."""

    def __init__(self, inner: Source) -> None:
        self.key = inner.key
        self.withdrawn = False
        self._inner = inner
        self._failing = False

    @property
    def cursor(self) -> Cursor:
        return self._inner.cursor

    @cursor.setter
    def cursor(self, cursor: Cursor) -> None:
        self._inner.cursor = cursor

    @property
    def settings(self) -> Settings:
        return self._inner.settings

    @property
    def pod(self) -> Pod | None:
        """None for a sidecar that may not read its own pod."""
        return self._inner.record.pod if isinstance(self._inner, PodSource) else None

    @property
    def warnings(self) -> list[str]:
        return self._inner.warnings if isinstance(self._inner, PodSource) else []

    def sample(self, detail_due: float, patience: float) -> Sample | None:
        try:
            sample = self._inner.sample(detail_due, patience)
        except Exception as error:
            if not self._failing:
                _log.exception("a probe failed", extra={"workload": self.key})
            self._failing = True
            self._inner.close()
            why = f"the probe failed with {type(error).__name__}"
            return self.failed_sample(Unreadable(why, "report this fault, with the agent's log"))
        self._failing, self.withdrawn = False, sample is None
        return sample

    def failed_sample(self, problem: Unreadable) -> Sample:
        return self._inner.failed_sample(problem)

    def is_over(self, verdict: Verdict) -> bool:
        return self._inner.is_over(verdict)

    def close(self) -> None:
        self._inner.close()


class ShieldedTargets:
    def __init__(self, inner: Targets) -> None:
        self._inner = inner

    def arrivals(self) -> Sequence[Source]:
        return [ShieldedSource(source) for source in self._inner.arrivals()]

    def outcome(self, last_verdicts: Sequence[Verdict]) -> None:
        """An agent has no end."""

    def close(self) -> None:
        self._inner.close()
