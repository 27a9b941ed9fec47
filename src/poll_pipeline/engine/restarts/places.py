"""How far a run had got, whether its step has gone back, and what a restart repeats."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from poll_pipeline.engine.progress.memory import StepMemory
from poll_pipeline.logs.counters import total_of
from poll_pipeline.model.sample import Logs
from poll_pipeline.model.steps import Count, CounterKind

# Ranks log the same steps, one a little behind another.
_STRIDES_OF_SLACK = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Place:
    """Where a run stands. Stored with the history, so a field is only ever added, with a default."""

    # Of the counter that is its step.
    key: int
    step: int | float
    stride: float = 1.0
    total: int | None = None
    # The counter starts again with each epoch.
    cycles: bool = False
    epoch: int | float | None = None
    step_seconds: float = 0.0

    @classmethod
    def of(cls, steps: StepMemory) -> "Place | None":
        if (step := steps.step) is None or steps.key is None:
            return None
        epochs = (one for one in steps.counters.values() if one.kind is CounterKind.EPOCH and one is not step)
        epoch = max(epochs, key=lambda one: one.moved_at, default=None)
        rate = steps.pace.usual_rate or steps.pace.rate
        return cls(
            key=steps.key,
            step=step.value,
            stride=step.stride or 1,
            total=total_of(step, steps.counters.values()),
            cycles=step.restarts > 0,
            epoch=epoch.value if epoch else None,
            step_seconds=1 / rate if rate else 0.0,
        )

    def ahead_of(self, other: "Place") -> float:
        """In steps. Negative if it is behind."""
        by_epoch = (self.cycles or other.cycles) and self.epoch is not None and other.epoch is not None
        epochs = int(self.epoch or 0) - int(other.epoch or 0) if by_epoch else 0
        return self.step - other.step + epochs * (self.total or max(self.step, other.step))

    def is_past(self, other: "Place") -> bool:
        return self.key != other.key or self.ahead_of(other) > other.stride

    def repeats(self, first: "Place") -> int:
        """The steps up to here that a run does again, whose `first` logged step is given."""
        if first.key != self.key:
            return 0
        return max(0, round(self.ahead_of(first) + self.stride))


class StepBack(NamedTuple):
    """The step has gone from `top` to `first`. `midway`: not from its total, and so not because its work was done."""

    top: Place
    first: Place
    midway: bool


def step_back(place: Place | None, logs: Logs | None) -> StepBack | None:
    if place is None or logs is None:
        return None
    counts = (
        count for log in logs.steps if not log.backlog for count in log.counts if count.key == place.key
    )
    count = max(counts, key=lambda count: count.rises, default=None)
    if count is None or _begins_an_epoch(place, logs):
        return None
    if count.first < place.step - _STRIDES_OF_SLACK * place.stride:
        top, first = place.step, count.first
        # With no total, only a return to the middle tells that it is no new stage.
        midway = top + place.stride < place.total if place.total else first > _STRIDES_OF_SLACK * place.stride
    elif count.restarts:
        top, first, midway = _within_one_tick(count, place)
    else:
        return None
    return StepBack(replace(place, step=top), replace(place, step=first), midway and not place.cycles)


def _begins_an_epoch(place: Place, logs: Logs) -> bool:
    """Its first epoch has just ended. Only after that is the step known to start again with each."""
    epochs = [
        count.last
        for log in logs.steps
        for count in log.counts
        if count.kind is CounterKind.EPOCH and count.key != place.key
    ]
    return not place.cycles and place.epoch is not None and int(max(epochs, default=0)) > place.epoch


def _within_one_tick(count: Count, place: Place) -> tuple[float, float, bool]:
    """A count that falls from over half its total is taken to have reached it, so that top is not known."""
    top = count.first + count.advance - count.last
    known = count.restarts == 1 and not (place.total and top >= place.total)
    top = top if known else count.first
    risen_since = max(0.0, count.rises * place.stride - (top - count.first))
    first = max(min(count.last, place.stride), count.last - risen_since)
    return _plain(top), _plain(first), known and bool(place.total)


def _plain(step: float) -> int | float:
    return int(step) if step == int(step) else step
