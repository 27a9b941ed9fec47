"""Tells a steady climb from jitter, a step or a sawtooth, at any pace, in bounded memory."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

_POINTS = 8
# Each scale is half as fine as the one before, so the coarsest spans 4,096 ticks.
_SCALES = 10
# As a share of the limit: more than jitter of 2% either way can add up to.
_LEAST_RISE = 0.05


class Point(NamedTuple):
    clock: float
    share: float


@dataclass(frozen=True, slots=True)
class Trend:
    """Of two points only the lower passes to the next scale, since a leak raises the troughs too."""

    scales: tuple[tuple[Point, ...], ...] = ((),) * _SCALES
    added: int = 0

    def add(self, point: Point) -> "Trend":
        scales, added = list(self.scales), self.added + 1
        for index, points in enumerate(scales):
            scales[index] = (*points, point)[-_POINTS:]
            if added % (2 << index):
                break
            point = _lowest(scales[index][-2:])
        return Trend(tuple(scales), added % (1 << _SCALES))

    def pace(self) -> float | None:
        """The share gained each second, on the finest scale that shows a climb that still goes on."""
        paces = (_pace(points, self.scales[0][-1]) for points in self.scales if len(points) == _POINTS)
        return next(filter(None, paces), None)


def _lowest(points: tuple[Point, ...]) -> Point:
    return min(points, key=lambda point: point.share)


def _pace(points: tuple[Point, ...], now: Point) -> float | None:
    troughs = [_lowest(points[start : start + 2]) for start in range(0, _POINTS, 2)]
    first, last = troughs[0], troughs[-1]
    rise = last.share - first.share
    if rise < _LEAST_RISE or any(b.share - a.share < rise / 6 for a, b in pairwise(troughs)):
        return None
    pace = rise / (last.clock - first.clock)
    return pace if now.share - last.share >= pace * (now.clock - last.clock) / 2 else None
