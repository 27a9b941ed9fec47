"""The GPU signal advances when any of the workload's GPUs is above the floor."""

from dataclasses import dataclass
from typing import Self

from poll_pipeline.engine.signals.track import Track
from poll_pipeline.engine.tick import Tick
from poll_pipeline.sample import Unreadable
from poll_pipeline.verdict import Signal, SignalState

_NO_UTILIZATION = Unreadable(
    "nvidia-smi reports no utilisation for a GPU, as under MIG",
    "set signals_off to gpu, so that a stall waits for one window and not two",
)


@dataclass(frozen=True, kw_only=True)
class GpuTrack(Track):
    signal = Signal.GPU
    reason = "gpu-busy"

    utilization: tuple[float | None, ...] = ()

    def observe(self, tick: Tick) -> Self:
        gpus = tick.readings.gpus
        if gpus is None:
            # A slow nvidia-smi has yet to answer. Its last word stands until it does, or times out.
            return self._marked(tick, self.state, self.unreadable)
        if isinstance(gpus, Unreadable):
            return self._marked(tick, SignalState.UNKNOWN, gpus, utilization=())
        utilization = tuple(gpu.utilization for gpu in gpus)
        if any(percent is not None and percent > tick.settings.gpu_floor for percent in utilization):
            return self._marked(tick, SignalState.ADVANCING, utilization=utilization)
        if None in utilization:
            return self._marked(tick, SignalState.UNKNOWN, _NO_UTILIZATION, utilization=utilization)
        return self._marked(tick, SignalState.FLAT, utilization=utilization)

    def describe(self) -> str:
        return f"A GPU is {max(percent or 0 for percent in self.utilization):.0f}% busy."
