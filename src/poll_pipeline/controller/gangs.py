"""Keeps each gang's history, and judges a gang again when there is news of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from poll_pipeline import fleet
from poll_pipeline.controller.view import GangKey
from poll_pipeline.verdict import Verdict


@dataclass(frozen=True, slots=True)
class Judged:
    members: Sequence[fleet.Member]
    at: float
    history: fleet.GangHistory
    # By the pod's uid.
    verdicts: Mapping[str, Verdict]
    # None while nothing shows that the pods work together.
    gang: fleet.GangVerdict | None


def judge(before: Judged | None, members: Sequence[fleet.Member], now: float, interval: float) -> Judged:
    if before and before.members == members and now - before.at < interval:
        return before
    ruling = fleet.judge_gang(before.history if before else fleet.GangHistory(), members, now, interval)
    verdicts = {member.key: verdict for member, verdict in zip(members, ruling.verdicts, strict=True)}
    return Judged(members, now, ruling.history, verdicts, ruling.gang)


Rulings = Mapping[GangKey, Judged]
