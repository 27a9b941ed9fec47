"""Looks inside a pod for a caller, no more often than a job can bear."""

import threading
from collections.abc import Callable
from functools import partial

from poll_pipeline.daemon.recent import RecentResults
from poll_pipeline.model.stacks import Explanation
from poll_pipeline.watching.watcher import Judgement

_KEPT_SECONDS, _MAX_KEPT = 5.0, 256
# Each look starts processes, which count against the agent's own limits.
_AT_ONCE = 4


class RequestedLooks:
    def __init__(
        self,
        latest: Callable[[str, str], Judgement | None],
        explain: Callable[[Judgement], Explanation],
        kept_seconds: float = _KEPT_SECONDS,
    ) -> None:
        self._latest = latest
        self._explain = explain
        self._recent: RecentResults[Explanation] = RecentResults(kept_seconds, _MAX_KEPT)
        self._turns = threading.BoundedSemaphore(_AT_ONCE)

    def __call__(self, namespace: str, pod: str) -> Explanation | None:
        """None for a pod that this agent does not watch."""
        judged = self._latest(namespace, pod)
        return self._recent.get(judged.number, partial(self._look, judged)) if judged else None

    def _look(self, judged: Judgement) -> Explanation:
        with self._turns:
            return self._explain(judged)
