"""Each signal against its floor, as the terminal shows it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from poll_pipeline.durations import describe_duration
from poll_pipeline.settings import Settings
from poll_pipeline.units import describe_rate
from poll_pipeline.verdict import AgeEvidence, Signal, SignalState, Verdict

STATE_STYLES = {
    SignalState.ADVANCING: "green",
    SignalState.WEAK: "yellow",
    SignalState.FLAT: "dim",
    SignalState.UNKNOWN: "magenta",
    SignalState.OFF: "dim",
}
# Without colour too, a tall bar is at or above the floor and a low one is below it.
_BELOW_FLOOR, _ABOVE_FLOOR = "▁▂▃", "▅▆▇█"
_NO_VALUE = "-"


class Gauge(NamedTuple):
    state: SignalState
    now: str
    floor: str
    # The value as a multiple of the floor.
    level: float


def gauges(verdict: Verdict, settings: Settings) -> dict[Signal, Gauge]:
    evidence = verdict.evidence
    window = describe_duration(settings.phase_windows.get(verdict.phase or "", settings.stall_after))

    def by_age(file: AgeEvidence, nothing: str) -> Gauge:
        level = {SignalState.ADVANCING: 1000.0, SignalState.WEAK: 0.5}.get(file.state, 0.0)
        if file.age_seconds is None:
            return Gauge(file.state, nothing if file.state is SignalState.FLAT else _NO_VALUE, window, level)
        return Gauge(file.state, f"{describe_duration(file.age_seconds)} old", window, level)

    def by_rate(state: SignalState, rate: float | None, floor: float, direction: str = "") -> Gauge:
        now = _NO_VALUE if rate is None else describe_rate(rate) + (direction if rate else "")
        return Gauge(state, now, describe_rate(floor), (rate or 0) / floor)

    gpu, cpu, network = evidence.gpu, evidence.cpu, evidence.network
    known = [percent for percent in gpu.utilization if percent is not None]
    if known:
        gpu_now = f"{max(known):.0f}%" + (f" (top of {len(known)})" if len(known) > 1 else "")
    else:
        gpu_now = "no GPU" if gpu.state is SignalState.FLAT else _NO_VALUE
    cpu_floor = cpu.floor or settings.cpu_floor_min
    cpu_now = _NO_VALUE if cpu.cores is None else f"{cpu.cores:.2f} cores"
    received, sent = network.rx_bytes_per_second, network.tx_bytes_per_second
    outward = (sent or 0) > (received or 0)
    return {
        Signal.LOGS: by_age(evidence.logs, "no line yet"),
        Signal.OUTPUTS: by_age(evidence.outputs, "none"),
        Signal.GPU: Gauge(
            gpu.state, gpu_now, f"{settings.gpu_floor:g}%", max(known, default=0) / (settings.gpu_floor or 1)
        ),
        Signal.CPU: Gauge(cpu.state, cpu_now, f"{cpu_floor:.2f} cores", (cpu.cores or 0) / cpu_floor),
        Signal.NETWORK: by_rate(
            network.state, sent if outward else received, settings.network_floor, " out" if outward else " in"
        ),
        Signal.IO: by_rate(evidence.io.state, evidence.io.bytes_per_second, settings.io_floor),
    }


def sparkline(past: Sequence[Gauge], width: int) -> Text:
    line = Text(no_wrap=True)
    for gauge in past[-width:] if width > 0 else ():
        line.append(_bar(gauge), STATE_STYLES[gauge.state])
    return line


def _bar(gauge: Gauge) -> str:
    if gauge.state in (SignalState.UNKNOWN, SignalState.OFF):
        return "?" if gauge.state is SignalState.UNKNOWN else " "
    if gauge.state is SignalState.ADVANCING:
        return _ABOVE_FLOOR[min(round(math.log10(max(gauge.level, 1))), len(_ABOVE_FLOOR) - 1)]
    return _BELOW_FLOOR[min(math.ceil(gauge.level * 2 - 0.25), len(_BELOW_FLOOR) - 1)]
