"""Waiting to be told to stop."""

import signal
from queue import Empty, SimpleQueue


class Termination:
    """SIGTERM or SIGINT. Made on the main thread."""

    def __init__(self) -> None:
        # Unlike an Event, a SimpleQueue is safe to use from a signal handler.
        self._signals: SimpleQueue[int] = SimpleQueue()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda caught, _: self._signals.put(caught))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            self._signals.put(self._signals.get(timeout=timeout))
        except Empty:
            return False
        return True
