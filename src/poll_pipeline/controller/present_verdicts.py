"""Asks agents for the verdicts of healthy pods that somebody looks at. Their annotations can be hours old."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from poll_pipeline.model.pod import Pod
from poll_pipeline.verdict import Verdict

# A page waits no longer than this for an agent, and however many are open, a pod is asked about no more often.
_PATIENCE_SECONDS, _KEPT_SECONDS = 1.0, 2.0
_CALLERS, _MAX_CALLS = 8, 500


class _Call(NamedTuple):
    answer: Future[Verdict | None]
    # By the monotonic clock.
    made_at: float


class PresentVerdicts:
    def __init__(self, ask: Callable[[Pod], Verdict | None]) -> None:
        self._ask = ask
        self._callers = ThreadPoolExecutor(_CALLERS)
        self._lock = threading.Lock()
        # By the pod's uid.
        self._calls: dict[str, _Call] = {}

    def of(self, pods: Iterable[Pod]) -> list[Verdict]:
        """Those that come in time."""
        now, calls = time.monotonic(), []
        with self._lock:
            self._calls = {
                uid: call
                for uid, call in self._calls.items()
                if not call.answer.done() or now - call.made_at < _KEPT_SECONDS
            }
            for pod in pods:
                if pod.uid not in self._calls and len(self._calls) < _MAX_CALLS:
                    self._calls[pod.uid] = _Call(self._callers.submit(self._ask, pod), now)
                calls += [self._calls[pod.uid]] if pod.uid in self._calls else []
        wait([call.answer for call in calls if now - call.made_at < _PATIENCE_SECONDS], _PATIENCE_SECONDS)
        return [verdict for call in calls if call.answer.done() and (verdict := call.answer.result())]
