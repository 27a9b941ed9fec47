"""Runs a tick's probes one after another while they are quick, and side by side once they are not.

Threads that read /proc at once hand the interpreter's lock to and fro at each system call, which can double
their cost. And to start a thread costs half as much as to probe a small workload.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from poll_pipeline.sources.errand import settle

T = TypeVar("T")


def start_in_turn(calls: Sequence[Callable[[], T]], head_start: float) -> list[Future[T]]:
    """Return once all have started. None waits for the one before it for longer than `head_start` seconds."""
    turns = _Turns(calls)
    while turns.waiting:
        turns.add_worker()
        while (left := turns.last_start + head_start - time.monotonic()) > 0:
            if turns.drained.wait(left):
                break
    return turns.futures


class _Turns(Generic[T]):
    def __init__(self, calls: Sequence[Callable[[], T]]) -> None:
        self.futures: list[Future[T]] = [Future() for _ in calls]
        self.waiting = deque(zip(self.futures, calls, strict=True))
        self.last_start = 0.0
        # A worker has found nothing left to start.
        self.drained = threading.Event()

    def add_worker(self) -> None:
        self.last_start = time.monotonic()
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            try:
                future, call = self.waiting.popleft()
            except IndexError:
                self.drained.set()
                return
            self.last_start = time.monotonic()
            settle(future, call)
