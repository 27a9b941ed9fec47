"""Each signal's value and floor, and the rate of steps, over the last few windows."""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from poll_pipeline.verdict import Progress, Signal, SignalState, Verdict

MAX_POINTS = 120
_WINDOWS = 3
# These signals' value is an age in seconds, and their floor is the window: a limit to stay under.
AGES = frozenset({Signal.LOGS, Signal.OUTPUTS})
_STATES = tuple(SignalState)
# The fields of a `_SeriesPoint`. As objects they would take ten times the room.
_PACKED = struct.Struct(f"<4f{len(Signal)}f{len(Signal)}B")
_MAX_PACKED = 3e38


@dataclass(frozen=True, slots=True)
class Trace:
    """One signal, with an item for each of the series' times. A value that was not read is None.

    Values are seconds for `AGES`, the busiest GPU's percent, the busiest process's cores, or bytes a second.
    """

    signal: Signal
    values: tuple[float | None, ...]
    floors: tuple[float | None, ...]
    states: tuple[SignalState, ...]


@dataclass(frozen=True, slots=True)
class Series:
    # The pod's.
    uid: str | None = None
    # In seconds since 1970, oldest first. A point stands for all ticks since the one before, by their most active.
    times: tuple[float, ...] = ()
    traces: tuple[Trace, ...] = ()
    # Steps a second, with an item for each time. Both are empty if the job has shown no rate.
    step_rates: tuple[float | None, ...] = ()
    usual_step_rates: tuple[float | None, ...] = ()

    def __post_init__(self) -> None:
        columns = [column for t in self.traces for column in (t.values, t.floors, t.states)]
        if self.step_rates or self.usual_step_rates:
            columns += self.step_rates, self.usual_step_rates
        if len(self.times) > MAX_POINTS or any(len(column) != len(self.times) for column in columns):
            raise ValueError(f"a series has at most {MAX_POINTS} times, and each trace an item for each")


class Floors(Protocol):
    """The floors that a verdict does not carry. A workload's settings have them."""

    @property
    def gpu_floor(self) -> float: ...
    @property
    def network_floor(self) -> float: ...
    @property
    def io_floor(self) -> float: ...


class _SeriesPoint(NamedTuple):
    """NaN stands for what was not read."""

    window: float
    cpu_floor: float
    step_rate: float
    usual_step_rate: float
    values: tuple[float, ...]
    # As places in `_STATES`, where the more active come first.
    states: tuple[int, ...]

    @classmethod
    def of(cls, verdict: Verdict) -> "_SeriesPoint":
        seen = verdict.evidence
        readings = {
            Signal.LOGS: [seen.logs.age_seconds],
            Signal.OUTPUTS: [seen.outputs.age_seconds],
            Signal.GPU: list(seen.gpu.utilization),
            Signal.CPU: [seen.cpu.cores],
            Signal.NETWORK: [seen.network.rx_bytes_per_second, seen.network.tx_bytes_per_second],
            Signal.IO: [seen.io.bytes_per_second],
        }
        values = tuple(_highest(*readings[signal]) for signal in Signal)
        states = tuple(_STATES.index(seen.of(signal).state) for signal in Signal)
        progress = verdict.progress or Progress()
        rate, usual = (
            min(_highest(r), _MAX_PACKED)
            for r in (progress.steps_per_second, progress.usual_steps_per_second)
        )
        return cls(_highest(verdict.window_seconds), _highest(seen.cpu.floor), rate, usual, values, states)

    @classmethod
    def unpack(cls, packed: bytes) -> "_SeriesPoint":
        window, cpu_floor, rate, usual, *rest = _PACKED.unpack(packed)
        return cls(window, cpu_floor, rate, usual, tuple(rest[: len(Signal)]), tuple(rest[len(Signal) :]))

    def pack(self) -> bytes:
        return _PACKED.pack(
            self.window, self.cpu_floor, self.step_rate, self.usual_step_rate, *self.values, *self.states
        )

    def covering(self, earlier: "_SeriesPoint") -> "_SeriesPoint":
        pairs = zip(Signal, self.values, earlier.values, strict=True)
        values = tuple(now if signal in AGES else _highest(now, then) for signal, now, then in pairs)
        return self._replace(values=values, states=tuple(map(min, self.states, earlier.states)))


class SeriesRecorder:
    """One workload's, in about 15 kB. However long a stall lasts, the window that led up to it stays."""

    def __init__(self, uid: str | None = None) -> None:
        self.uid = uid
        self._times: list[float] = []
        self._points: list[bytes] = []

    @classmethod
    def resume(cls, series: Series) -> "SeriesRecorder":
        """Goes on from what another has recorded. A signal that it did not know was not read."""
        recorder, blank = cls(series.uid), (None,) * len(series.times)
        known = {trace.signal: trace for trace in series.traces}
        unread = (SignalState.UNKNOWN,) * len(blank)
        traces = {signal: known.get(signal) or Trace(signal, blank, blank, unread) for signal in Signal}
        floors = traces[Signal.LOGS].floors, traces[Signal.CPU].floors
        columns = *floors, series.step_rates or blank, series.usual_step_rates or blank
        for at, time in enumerate(series.times):
            window, cpu_floor, rate, usual = (_highest(column[at]) for column in columns)
            values = tuple(_highest(trace.values[at]) for trace in traces.values())
            states = tuple(_STATES.index(trace.states[at]) for trace in traces.values())
            recorder._times.append(time)
            recorder._points.append(_SeriesPoint(window, cpu_floor, rate, usual, values, states).pack())
        return recorder

    def add(self, verdict: Verdict) -> None:
        now, window = verdict.time.timestamp(), verdict.window_seconds
        # The same verdict again, or a clock that was set back.
        while self._times and self._times[-1] >= now:
            del self._times[-1], self._points[-1]
        self._times.append(now)
        self._points.append(_SeriesPoint.of(verdict).pack())
        if window:
            oldest = now - max(_WINDOWS * window, (verdict.quiet_seconds or 0) + window)
            while self._times[0] < oldest:
                del self._times[0], self._points[0]
        if len(self._times) > MAX_POINTS:
            self._join_the_closest()

    def series(self, settings: Floors) -> Series:
        points = [_SeriesPoint.unpack(packed) for packed in self._points]
        floors = dict.fromkeys(AGES, tuple(point.window for point in points)) | {
            Signal.GPU: (settings.gpu_floor,) * len(points),
            Signal.CPU: tuple(point.cpu_floor for point in points),
            Signal.NETWORK: (settings.network_floor,) * len(points),
            Signal.IO: (settings.io_floor,) * len(points),
        }
        traces = tuple(
            Trace(
                signal,
                tuple(_rounded(point.values[place]) for point in points),
                tuple(map(_rounded, floors[signal])),
                tuple(_STATES[point.states[place]] for point in points),
            )
            for place, signal in enumerate(Signal)
        )
        times = tuple(round(time, 1) for time in self._times)
        rates = tuple(_rounded(point.step_rate) for point in points)
        if all(rate is None for rate in rates):
            return Series(self.uid, times, traces)
        return Series(self.uid, times, traces, rates, tuple(_rounded(p.usual_step_rate) for p in points))

    def _join_the_closest(self) -> None:
        times, points = self._times, self._points
        place = min(range(1, len(times) - 1), key=lambda at: times[at + 1] - times[at - 1])
        points[place + 1] = (
            _SeriesPoint.unpack(points[place + 1]).covering(_SeriesPoint.unpack(points[place])).pack()
        )
        del times[place], points[place]


def _highest(*values: float | None) -> float:
    return max((value for value in values if value is not None and math.isfinite(value)), default=math.nan)


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else float(f"{value:.4g}")
