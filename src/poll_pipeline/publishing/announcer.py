"""The webhook's messages for a program that keeps no state, such as `run` and `watch`."""

from dataclasses import replace

from poll_pipeline.publishing.changes import next_message
from poll_pipeline.publishing.episodes import Episode, follow_episodes
from poll_pipeline.publishing.outbox import close_all
from poll_pipeline.publishing.sinks import WEBHOOK, Sinks
from poll_pipeline.settings import Settings
from poll_pipeline.verdict import Confidence, Verdict


class Announcer:
    """Give it every verdict, and close it at the end. It does nothing if the settings name no webhook."""

    def __init__(self, settings: Settings) -> None:
        self._sinks = Sinks(settings)
        # Both by the workload's name, or by its gang's.
        self._told: dict[str, dict[str, str]] = {}
        self._episodes: dict[str, dict[str, Episode]] = {}

    def tell(self, verdict: Verdict) -> None:
        """Send it if it is news. Never waits for the receiver."""
        workload, gang = verdict.workload, verdict.gang
        subject = f"gang {workload.namespace}/{gang.name}" if gang else workload.uid or workload.name
        if not (self._sinks.outboxes and _speaks_for_its_gang(verdict, self._told.get(subject, {}))):
            return
        # Members that die one after another are one death of their gang.
        whole = replace(verdict, workload=replace(workload, container_id=None, pid=None)) if gang else verdict
        self._told[subject], message = next_message(self._told.get(subject, {}), WEBHOOK, whole)
        if message:
            self._sinks.put(subject, replace(message.verdict, workload=workload), message.delivery_id)
        nameless = replace(whole, workload=replace(whole.workload, uid=subject))
        self._episodes[subject], due = follow_episodes(self._episodes.get(subject, {}), nameless)
        for advisory, delivery_id in due.items():
            self._sinks.put(subject, verdict, delivery_id, advisory)

    def close(self, timeout: float = 5.0) -> None:
        """Give what still waits a last chance, for at most `timeout` seconds."""
        close_all(self._sinks.outboxes.values(), timeout)


def _speaks_for_its_gang(verdict: Verdict, told: dict[str, str]) -> bool:
    """A member does if it has the gang's status, unless another has told of the same stall with more confidence."""
    gang = verdict.gang
    outdone = (
        verdict.confidence is Confidence.LOW and told.get(WEBHOOK) == f"{verdict.status} {Confidence.HIGH}"
    )
    return gang is None or (gang.status in (None, verdict.status) and not outdone)
