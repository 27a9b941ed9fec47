"""Notices when the processes that ran a job have gone, and others have taken their place."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from poll_pipeline.model.sample import TICKS_PER_SECOND, Process, Readings, Role

# A job's ranks are older than their workers.
_MAX_PROCESSES = 64
# A helper that ends has used far less CPU than the job. A launcher that imports torch has used about as much.
_MIN_CPU_SHARE = 1 / 3


class KnownProcess(NamedTuple):
    start: int
    parent: int
    cpu: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Turnover:
    """Stored with the history, so a field is only ever added, with a default. Times are since boot."""

    # Those that do the job's work, by PID.
    known: dict[int, KnownProcess] = field(default_factory=dict)
    # When processes that mattered were last seen alive, and their parents.
    lost_after: float | None = None
    parents: tuple[int, ...] = ()
    # When the oldest of them had started.
    lost_began: float = 0.0
    # One of those parents is a shell or the like, and so no part of the job.
    by_a_script: bool = False
    # When the first of their successors started.
    replaced_at: float | None = None
    # The parents that have restarted the job before. They outgrow a job that keeps failing at once.
    launchers: tuple[int, ...] = ()

    def observe(self, readings: Readings, last_clock: float) -> "Turnover":
        live = [p for p in readings.processes if p.role is Role.WORK and not p.ended]
        oldest = live if len(live) <= _MAX_PROCESSES else heapq.nsmallest(_MAX_PROCESSES, live, key=_age)
        known = {p.pid: KnownProcess(p.start, p.parent, p.cpu + p.reaped_cpu) for p in oldest}
        gone = [one for pid, one in self.known.items() if pid not in known or known[pid].start != one.start]
        turnover = self._with_losses(gone, known, readings, last_clock) if gone else self
        if turnover.lost_after is None or turnover.replaced_at is not None:
            return replace(turnover, known=known)
        successors = (
            p.start / TICKS_PER_SECOND
            for p in oldest
            if p.start / TICKS_PER_SECOND > turnover.lost_after
            and (p.parent in turnover.parents or p.parent not in known)
        )
        return replace(turnover, known=known, replaced_at=min(successors, default=None))

    def settled(self, *, restarted: bool) -> "Turnover":
        """The loss has been judged."""
        return Turnover(known=self.known, launchers=self.parents if restarted else self.launchers)

    def _with_losses(
        self,
        gone: list[KnownProcess],
        left: Mapping[int, KnownProcess],
        readings: Readings,
        last_clock: float,
    ) -> "Turnover":
        survivors = (
            one.cpu for pid, one in self.known.items() if pid in left and left[pid].start == one.start
        )
        least = _MIN_CPU_SHARE * max(survivors, default=0)
        lost = [one for one in gone if one.cpu >= least or one.parent in self.launchers]
        if not lost:
            return self
        parents, began = {one.parent for one in lost}, min(one.start for one in lost) / TICKS_PER_SECOND
        if self.lost_after is not None and self.replaced_at is None:
            parents, began = parents | set(self.parents), min(began, self.lost_began)
        return replace(
            self,
            lost_after=last_clock,
            lost_began=began,
            parents=tuple(sorted(parents))[:_MAX_PROCESSES],
            by_a_script=any(p.pid in parents and p.role is not Role.WORK for p in readings.processes)
            and parents.isdisjoint(left),
            replaced_at=None,
        )


def _age(process: Process) -> tuple[int, int]:
    return process.start, process.pid
