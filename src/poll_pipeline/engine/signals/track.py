"""What the rules need to know of any signal."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from poll_pipeline.engine.tick import Tick
from poll_pipeline.sample import Unreadable
from poll_pipeline.verdict import Signal, SignalState


@dataclass(frozen=True, kw_only=True)
class Track(ABC):
    """Moments are on the probed machine's clock."""

    signal: ClassVar[Signal]
    # The reason of a `running` verdict when this signal advances.
    reason: ClassVar[str]

    state: SignalState = SignalState.FLAT
    advanced_at: float | None = None
    weak_at: float | None = None
    unknown_at: float | None = None
    unreadable: Unreadable | None = None

    @abstractmethod
    def observe(self, tick: Tick) -> Self: ...

    @abstractmethod
    def describe(self) -> str:
        """Say in a sentence how the signal is advancing."""

    def worked_for(self, tick: Tick) -> float:
        """How many seconds of the tick this signal's advance vouches for."""
        return tick.elapsed or 0.0

    def age(self, clock: float) -> float | None:
        return None if self.advanced_at is None else round(max(0.0, clock - self.advanced_at), 2)

    def weak_since(self, moment: float) -> bool:
        return self.weak_at is not None and self.weak_at > moment

    def unknown_since(self, moment: float) -> bool:
        return self.unknown_at is not None and self.unknown_at > moment

    def _marked(
        self, tick: Tick, state: SignalState, unreadable: Unreadable | None = None, **changes: Any
    ) -> Self:
        moments = {_MOMENT_FIELDS[state]: tick.clock} if state in _MOMENT_FIELDS else {}
        # As dataclasses.replace, at a fraction of its cost. This runs six times for each sample.
        track = object.__new__(type(self))
        vars(track).update(vars(self), state=state, unreadable=unreadable, **(moments | changes))
        return track


_MOMENT_FIELDS = {
    SignalState.ADVANCING: "advanced_at",
    SignalState.WEAK: "weak_at",
    SignalState.UNKNOWN: "unknown_at",
}


def latest(*moments: float | None) -> float | None:
    return max((moment for moment in moments if moment is not None), default=None)
