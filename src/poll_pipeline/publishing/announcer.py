"""The webhook's messages for a program that keeps no state, such as `run` and `watch`."""

import logging
import os
from dataclasses import replace

from poll_pipeline.publishing.changes import next_message
from poll_pipeline.publishing.episodes import Episode, follow_episodes
from poll_pipeline.publishing.outbox import close_all
from poll_pipeline.publishing.sinks import WEBHOOK, Sinks
from poll_pipeline.settings import Settings
from poll_pipeline.verdict import Confidence, Verdict

_log = logging.getLogger(__name__)
# As long as one attempt may take.
DELIVERY_WAIT_SECONDS = 10.0


class Announcer:
    """Give it every verdict, and close it at the end. It does nothing if the settings name no webhook."""

    def __init__(self, settings: Settings) -> None:
        self._sinks = Sinks(settings)
        # Both by the workload's name, or by its gang's.
        self._told: dict[str, dict[str, str]] = {}
        self._episodes: dict[str, dict[str, Episode]] = {}

    def tell(self, verdict: Verdict, subject: str | None = None) -> None:
        """Send it if it is news. Never waits for the receiver. `subject` joins the attempts of one job."""
        if verdict.workload.pod is None:
            verdict = replace(verdict, workload=replace(verdict.workload, node=os.uname().nodename))
        workload, gang = verdict.workload, verdict.gang
        name = f"gang {workload.namespace}/{gang.name}" if gang else workload.uid or workload.name
        subject = subject or name
        if not (self._sinks.outboxes and _speaks_for_its_gang(verdict, self._told.get(subject, {}))):
            return
        if subject not in self._told and not self._sinks.has_sink_for(verdict):
            _log.warning(
                "no route matches %s and there is no webhook_url, so nobody hears of it", workload.name
            )
        # Members that die one after another are one death of their gang.
        whole = replace(verdict, workload=replace(workload, container_id=None, pid=None)) if gang else verdict
        if workload.pod is None:
            # Delivery ids are made from the uid.
            whole = replace(whole, workload=replace(workload, uid=f"{workload.node} {name}"))
        self._told[subject], message = next_message(self._told.get(subject, {}), WEBHOOK, whole)
        if message:
            self._sinks.put(subject, replace(message.verdict, workload=workload), message.delivery_id)
        nameless = replace(whole, workload=replace(whole.workload, uid=subject)) if gang else whole
        self._episodes[subject], due = follow_episodes(self._episodes.get(subject, {}), nameless)
        for advisory, delivery_id in due.items():
            self._sinks.put(subject, verdict, delivery_id, advisory)

    def close(self, timeout: float = DELIVERY_WAIT_SECONDS) -> None:
        """Give what still waits a last chance, for at most `timeout` seconds."""
        close_all(self._sinks.outboxes.values(), timeout)


def _speaks_for_its_gang(verdict: Verdict, told: dict[str, str]) -> bool:
    """A member does if it has the gang's status, unless another has told of the same stall with more confidence."""
    gang = verdict.gang
    outdone = (
        verdict.confidence is Confidence.LOW and told.get(WEBHOOK) == f"{verdict.status} {Confidence.HIGH}"
    )
    return gang is None or (gang.status in (None, verdict.status) and not outdone)
