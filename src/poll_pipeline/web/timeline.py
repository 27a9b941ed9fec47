"""An incident's events, in the order in which they happened."""

from datetime import datetime
from typing import NamedTuple

from poll_pipeline.model.incident import Ending, Incident
from poll_pipeline.recovery.decisions import DecisionReason


class Event(NamedTuple):
    time: datetime
    text: str


def timeline_of(incident: Incident) -> list[Event]:
    """Recovery and the incident are kept by two threads, whose times can be a round apart.

    So the finding is put no later than recovery's first step, and the end no earlier than the eviction that caused it.
    """
    steps = sorted(incident.recovery, key=lambda step: step.time)
    found = min([incident.found_at, *(step.time for step in steps)])
    events = [
        Event(min(incident.stopped_at, found), "Progress stopped."),
        Event(found, f"Found: {incident.verdict.status} ({incident.cause})."),
        *([Event(found, finding)] if (finding := _culprits_finding(incident)) else []),
        *(Event(step.time, step.message) for step in steps),
    ]
    if incident.ended_at:
        evictions = [step.time for step in steps if step.reason == DecisionReason.EVICTED]
        causes = evictions[:1] if incident.ending == Ending.EVICTED else []
        events.append(Event(max(incident.ended_at, found, *causes), f"Ended: {incident.ending}."))
    return sorted(events, key=lambda event: event.time)


def _culprits_finding(incident: Incident) -> str | None:
    """What was found in the one pod, where the incident's summary is that of a whole gang."""
    verdict, gang = incident.verdict, incident.verdict.gang
    if gang and gang.culprit_summary:
        return f"{gang.culprit}: {gang.culprit_summary}"
    return f"{verdict.workload.pod}: {verdict.summary}" if verdict.summary != incident.summary else None
