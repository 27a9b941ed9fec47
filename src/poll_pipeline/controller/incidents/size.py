"""Cuts an incident to the size that etcd is asked to keep."""

from collections.abc import Iterator
from dataclasses import replace

from poll_pipeline.model.incident import Incident
from poll_pipeline.model.stack_budget import with_stacks_within
from poll_pipeline.util.formatting import shorten
from poll_pipeline.verdict import Evidence

LARGEST_RECORD = 40_000
_STACK_BYTES, _MAX_SOCKETS, _LONGEST_TEXT = 10_000, 20, 400


def cut_to_size(incident: Incident) -> Incident:
    for cut in _ever_smaller(incident):
        if len(cut.to_json().encode()) <= LARGEST_RECORD:
            break
    return cut


def _ever_smaller(incident: Incident) -> Iterator[Incident]:
    verdict = with_stacks_within(incident.verdict, _STACK_BYTES)
    # Those with bytes in a queue are the ones that a cause rests on.
    sockets = sorted(verdict.evidence.sockets, key=lambda socket: not (socket.rx_queue or socket.tx_queue))
    verdict = replace(verdict, evidence=replace(verdict.evidence, sockets=tuple(sockets[:_MAX_SOCKETS])))
    steps = tuple(replace(step, message=_short(step.message)) for step in incident.recovery)
    yield (incident := replace(incident, verdict=verdict, recovery=steps))
    yield (incident := replace(incident, series=None))
    gang, remedy = verdict.gang, verdict.remedy
    bare = replace(
        verdict,
        summary=_short(verdict.summary),
        phase=None,
        rule=None,
        evidence=Evidence(stacks=verdict.evidence.stacks),
        advisories=(),
        remedy=remedy and replace(remedy, text=_short(remedy.text)),
        gang=gang and replace(gang, summary=_short(gang.summary or "")),
    )
    yield replace(
        incident,
        verdict=bare,
        recovery=steps[-5:],
        error_text=incident.error_text and shorten(incident.error_text, 1000),
    )


def _short(text: str) -> str:
    return shorten(text, _LONGEST_TEXT)
