"""Memory is climbing toward its limit. High and steady is no risk."""

from dataclasses import dataclass, field
from typing import Self

from poll_pipeline.durations import describe_duration
from poll_pipeline.engine.advisories.advisor import Advisor, Signals
from poll_pipeline.engine.advisories.trend import Point, Trend
from poll_pipeline.engine.tick import Tick
from poll_pipeline.sample import Memory, Readings
from poll_pipeline.verdict import Advisory

# Below this share of the limit, a climb is most often a job that is loading its model.
_LEAST_SHARE = 0.6
_HORIZON_WINDOWS = 4


@dataclass(frozen=True, kw_only=True)
class OomRisk(Advisor):
    memory: Trend = field(default_factory=Trend)
    # Of whichever GPU is fullest.
    gpu_memory: Trend = field(default_factory=Trend)

    def observe(self, tick: Tick, signals: Signals) -> Self:
        memory, risk = _follow(self.memory, _memory_share(tick.readings), tick, "Memory")
        gpu_memory, gpu_risk = _follow(self.gpu_memory, _gpu_share(tick.readings), tick, "GPU memory")
        soonest = min(filter(None, (risk, gpu_risk)), key=lambda found: found.value or 0, default=None)
        return type(self)(memory=memory, gpu_memory=gpu_memory, advisory=soonest)


def _follow(trend: Trend, share: float | None, tick: Tick, subject: str) -> tuple[Trend, Advisory | None]:
    if share is None:
        return trend, None
    trend = trend.add(Point(tick.clock, round(share, 4)))
    if share < _LEAST_SHARE or (pace := trend.pace()) is None:
        return trend, None
    left = max(0.0, 1 - share) / pace
    if left > _HORIZON_WINDOWS * tick.window:
        return trend, None
    summary = (
        f"{subject} is at {share:.0%} of its limit, and at this pace runs out in {describe_duration(left)}."
    )
    return trend, Advisory("oom-risk", summary, round(left, 1))


def _memory_share(readings: Readings) -> float | None:
    memory = readings.resources.memory if readings.resources else None
    return memory.working_set / memory.limit if isinstance(memory, Memory) and memory.limit else None


def _gpu_share(readings: Readings) -> float | None:
    gpus = readings.gpus if isinstance(readings.gpus, tuple) else ()
    shares = (g.memory_used / g.memory_total for g in gpus if g.memory_used is not None and g.memory_total)
    return max(shares, default=None)
