"""The io signal advances when the processes read or write, their logs aside."""

from dataclasses import dataclass, field
from typing import Self

from poll_pipeline.engine.signals.flow import Flow
from poll_pipeline.engine.signals.track import Track
from poll_pipeline.engine.tick import Tick
from poll_pipeline.units import describe_rate
from poll_pipeline.verdict import Signal, SignalState


@dataclass(frozen=True, kw_only=True)
class IoTrack(Track):
    signal = Signal.IO
    reason = "io-bound"

    flow: Flow = field(default_factory=Flow)

    @property
    def rate(self) -> float | None:
        return None if self.state is SignalState.UNKNOWN or not self.flow.rates else max(self.flow.rates)

    def observe(self, tick: Tick) -> Self:
        flow = self.flow
        if tick.usage and tick.elapsed:
            # The log and the counters are read moments apart. The difference may go below zero, so that
            # a write which falls between the two cancels out on the next tick.
            logged = tick.readings.logs.size if tick.readings.logs else 0
            flow = flow.add(tick, tick.elapsed, tick.usage.read, tick.usage.written - logged)
        state = flow.state(tick.settings.io_floor)
        denied = tick.readings.io_denied
        if denied and state is not SignalState.ADVANCING:
            state = SignalState.UNKNOWN
        return self._marked(tick, state, denied, flow=flow)

    def describe(self) -> str:
        return f"It is reading or writing {describe_rate(self.rate or 0)}."
