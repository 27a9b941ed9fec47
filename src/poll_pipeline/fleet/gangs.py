"""Sorts the verdicts of one watcher into gangs, and keeps each gang's history."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from poll_pipeline.fleet.history import GangHistory, Member
from poll_pipeline.fleet.step import judge_gang
from poll_pipeline.verdict import GangRole, Verdict

Key = TypeVar("Key", bound=Hashable)

# A member with no new verdict for this long has ended. The gang's history still knows if it died.
_FORGOTTEN_AFTER_TICKS = 40


@dataclass(slots=True)
class _Seat:
    member: Member
    heard: int
    told: Verdict | None = None


@dataclass(slots=True)
class _Gang(Generic[Key]):
    history: GangHistory = field(default_factory=GangHistory)
    seats: dict[Key, _Seat] = field(default_factory=dict)


class Gangs(Generic[Key]):
    def __init__(self) -> None:
        self._gangs: dict[tuple[str | None, str], _Gang[Key]] = {}
        self._ticks = 0

    @property
    def remembered(self) -> set[Key]:
        return {key for gang in self._gangs.values() for key in gang.seats}

    def judge(self, fresh: Mapping[Key, Member], interval: float) -> dict[Key, Verdict]:
        """Take the members' verdicts of one tick, and return them as their gangs have it, culprits first.

        The last verdict of a member that has ended comes again if its part in the failure becomes known.
        """
        if not fresh:
            return {}
        self._ticks += 1
        now = max(member.verdict.time for member in fresh.values()).timestamp()
        homes = {key: (m.verdict.workload.namespace, m.membership.name) for key, m in fresh.items()}
        for key, home in homes.items():
            self._gangs.setdefault(home, _Gang()).seats[key] = _Seat(fresh[key], self._ticks)
        verdicts: dict[Key, Verdict] = {}
        for home, gang in list(self._gangs.items()):
            gang.seats = {
                key: seat
                for key, seat in gang.seats.items()
                if homes.get(key, home) == home and self._ticks - seat.heard < _FORGOTTEN_AFTER_TICKS
            }
            if not gang.seats:
                del self._gangs[home]
            elif home in homes.values():
                verdicts |= _news(gang, now, interval)
        return dict(sorted(verdicts.items(), key=lambda item: _order(item[1])))


def _news(gang: _Gang[Key], now: float, interval: float) -> dict[Key, Verdict]:
    seats = sorted(gang.seats.items(), key=lambda item: item[1].member.key)
    gang.history, verdicts, _ = judge_gang(gang.history, [seat.member for _, seat in seats], now, interval)
    news = {}
    for (key, seat), verdict in zip(seats, verdicts, strict=True):
        if seat.told is None or _culprit(verdict) not in (None, _culprit(seat.told)):
            news[key] = seat.told = verdict
    return news


def _culprit(verdict: Verdict) -> str | None:
    return verdict.gang.culprit if verdict.gang else None


def _order(verdict: Verdict) -> tuple[bool, str, str]:
    is_culprit = verdict.gang is not None and verdict.gang.role is GangRole.CULPRIT
    return not is_culprit, verdict.workload.name, verdict.workload.uid or ""
