"""What the rules need to know of any signal."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from poll_pipeline.engine.tick import Tick
from poll_pipeline.model.reasons import Reason
from poll_pipeline.model.sample import Readings, Unreadable
from poll_pipeline.settings import Settings
from poll_pipeline.util.formatting import describe_duration
from poll_pipeline.verdict import AgeEvidence, Signal, SignalState, Verdict


class Gauge(NamedTuple):
    """A signal against its floor, in words. `now` is None where there is no value."""

    state: SignalState
    now: str | None
    floor: str
    # The value as a multiple of the floor.
    level: float


@dataclass(frozen=True, kw_only=True)
class Track(ABC):
    """Moments are on the probed machine's clock."""

    signal: ClassVar[Signal]
    # The reason of a `running` verdict when this signal advances.
    reason: ClassVar[Reason]

    never_seen: ClassVar[str] = "none"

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

    @abstractmethod
    def coverage(self, readings: Readings, settings: Settings) -> str:
        """Say for `doctor` what is being read."""

    def evidence(self, clock: float) -> Any:
        """This signal's field of the evidence."""
        return AgeEvidence(self.state, self.age(clock))

    @classmethod
    def gauge(cls, verdict: Verdict, settings: Settings) -> Gauge:
        seen, window = verdict.evidence.of(cls.signal), describe_duration(verdict.window_seconds or 0)
        level = {SignalState.ADVANCING: 1000.0, SignalState.WEAK: 0.5}.get(seen.state, 0.0)
        if seen.age_seconds is None:
            return Gauge(
                seen.state, cls.never_seen if seen.state is SignalState.FLAT else None, window, level
            )
        return Gauge(seen.state, f"{describe_duration(seen.age_seconds)} old", window, level)

    def worked_for(self, tick: Tick) -> float:
        """How many seconds of the tick count as work, by this signal's advance."""
        return tick.elapsed or 0.0

    def only_waiting(self, since: float) -> Self:
        """Its activity is proved to have been a busy wait since then."""
        busy_until = None if self.advanced_at is None else min(self.advanced_at, since)
        return replace(self, state=SignalState.FLAT, advanced_at=busy_until, weak_at=None)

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


def rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
