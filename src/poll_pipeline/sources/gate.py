"""Lets only so many costly steps run at once, without letting one that hangs keep its place."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    def __init__(self, places: int, patience: float) -> None:
        """A step that has taken `patience` seconds goes on, but no longer counts."""
        self._places = places
        self._patience = patience
        self._freed = threading.Condition()
        # When each place lapses, by the monotonic clock.
        self._taken: dict[object, float] = {}

    @contextmanager
    def place(self) -> Iterator[None]:
        ticket = object()
        with self._freed:
            while (wait := self._time_to_next_place()) > 0:
                self._freed.wait(wait)
            self._taken[ticket] = time.monotonic() + self._patience
        try:
            yield
        finally:
            with self._freed:
                self._taken.pop(ticket, None)
                self._freed.notify()

    def _time_to_next_place(self) -> float:
        now = time.monotonic()
        self._taken = {ticket: lapses for ticket, lapses in self._taken.items() if lapses > now}
        return min(self._taken.values()) - now if len(self._taken) >= self._places else 0.0
