"""The webhook's messages on a gang: one when it fails, another if a doubt is lifted, and one at the end."""

from dataclasses import replace

from poll_pipeline.controller.incidents.ledger import TrackedIncident
from poll_pipeline.engine.endings import judge_disruption
from poll_pipeline.model.incident import Ending
from poll_pipeline.model.ranking import urgency
from poll_pipeline.publishing.sinks import Sinks
from poll_pipeline.util.digests import digest
from poll_pipeline.verdict import STALLS, Confidence, Evidence, GangRole, Status, Verdict

_ENDED = "ended"
# The gang's rules name nobody until news from each member's agent can have come.
_ROUNDS_TO_NAME_A_CULPRIT = 3
_LAST_STATUS: dict[str | None, Status] = {Ending.COMPLETED: Status.DONE, Ending.FAILED: Status.DEAD}


class GangMessages:
    def __init__(self, sinks: Sinks, interval: float) -> None:
        self._sinks = sinks
        self._patience = _ROUNDS_TO_NAME_A_CULPRIT * interval

    def tell(self, entry: TrackedIncident, now: float) -> None:
        incident, verdict = entry.incident, entry.incident.verdict
        if verdict.gang is None or (entry.queued == _ENDED and not incident.is_open):
            return
        early = incident.culprit is None and now - incident.found_at.timestamp() < self._patience
        if not (early and incident.is_open) and entry.queued not in (Confidence.HIGH, verdict.confidence):
            self._send(entry, verdict, verdict.confidence.value)
        # A gang that was told dead, and stays so, has no more news.
        if not incident.is_open and (verdict.status in STALLS or incident.ending != Ending.FAILED):
            self._send(entry, _last_word(entry), _ENDED)

    def _send(self, entry: TrackedIncident, verdict: Verdict, stage: str) -> None:
        def delivered() -> None:
            entry.told = stage

        incident, entry.queued = entry.incident, stage
        # A crash loop reopens its incident, so the count of restarts tells its messages apart.
        restarts = str(sum(member.verdict.restarts for member in entry.members))
        delivery_id = digest(incident.namespace, incident.name, stage, restarts)
        self._sinks.put((incident.namespace, incident.owner), verdict, delivery_id, settled=delivered)


def _last_word(entry: TrackedIncident) -> Verdict:
    """A member's verdict that shows the ending, or else one that says that the pods have gone."""
    incident = entry.incident
    assert incident.verdict.gang
    wanted = _LAST_STATUS.get(incident.ending, Status.RUNNING)
    verdicts = (member.verdict for member in entry.members if member.verdict.status is wanted)
    if (verdict := min(verdicts, key=urgency, default=None)) is None:
        gone = judge_disruption("evicted" if incident.ending == Ending.EVICTED else "deleted")
        verdict = replace(
            incident.verdict,
            time=incident.counted_until,
            since=incident.counted_until,
            status=gone.status,
            reason=gone.reason.value,
            confidence=gone.confidence,
            summary=gone.summary,
            evidence=Evidence(),
            remedy=None,
        )
    summary = f"The incident {incident.name} has ended: {incident.ending}."
    place = verdict.gang or replace(incident.verdict.gang, role=GangRole.MEMBER, rank=None)
    return replace(verdict, gang=replace(place, status=verdict.status, summary=summary, stacks=()))
