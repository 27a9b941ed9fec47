"""Fetches the text of an incident's first error from the agent that read it."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

from poll_pipeline.controller.incidents.ledger import TrackedIncident
from poll_pipeline.model.pod import Pod
from poll_pipeline.verdict import Status

_MAX_TRIES = 3
_SLACK = timedelta(minutes=1)


def add_error_text(entry: TrackedIncident, ask: Callable[[Pod], str | None]) -> None:
    """`ask` gives None if the agent does not answer."""
    incident, verdict = entry.incident, entry.incident.verdict
    # A stalled pod's verdict still has the failure of its last restart.
    if not verdict.failure or (
        verdict.status is not Status.DEAD and verdict.failure.time < incident.stopped_at - _SLACK
    ):
        return
    if (wanted := (verdict.workload.uid, verdict.failure.time)) != entry.text_of:
        if entry.text_of:
            entry.incident = replace(incident, error_text=None)
        entry.text_of, entry.text_tries = wanted, _MAX_TRIES
    pod = next((member.pod for member in entry.members if member.pod.uid == verdict.workload.uid), None)
    if entry.text_tries and pod:
        text = ask(pod)
        entry.text_tries = entry.text_tries - 1 if text is None else 0
        if text:
            entry.incident = replace(entry.incident, error_text=text)
