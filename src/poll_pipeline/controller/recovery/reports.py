"""Makes each decision an Event, a metric and a line of JSON."""

import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from poll_pipeline.kube.client import ApiError, Kube, resource_path
from poll_pipeline.pod import Json
from poll_pipeline.recovery.decisions import Decision, Reason
from poll_pipeline.recovery.jobs import Job
from poll_pipeline.sinks.outbox import DeliveryError, Outbox
from poll_pipeline.text import printable
from poll_pipeline.verdict import Status

_LONGEST_NOTE = 1024
_SETBACKS = frozenset({Reason.EVIDENCE_NOT_SAVED, Reason.EVICTION_FAILED, Reason.NOT_RECOVERED})


class Reports(Collector):
    def __init__(self, kube: Kube) -> None:
        self.leading: Callable[[], bool] = lambda: False
        self._kube = kube
        self._events = Outbox("recovery-event")
        # Each starts at 0, or Prometheus would see no increase in the first.
        self._counts = Counter(dict.fromkeys(Reason, 0))
        # By job, and None for all jobs. It is replaced and never changed, since scrapes read it.
        self._for_a_person: dict[str | None, Reason] = {}

    def tell(self, decision: Decision, subject: Json) -> None:
        """`subject` is a reference to the object on which the Event goes."""
        now, reason = datetime.now(UTC), decision.reason
        self._counts[reason] += 1
        if reason.needs_person:
            self._for_a_person = self._for_a_person | {decision.owner: reason}
        elif reason is Reason.EVICTED:
            self._for_a_person = {
                key: why for key, why in self._for_a_person.items() if key != decision.owner
            }
        self._events.put(decision.owner, partial(self._post, _event(decision, subject, now)))
        namespace, owner = _split(decision.owner)
        line = {
            "schema": 1,
            "time": f"{now:%Y-%m-%dT%H:%M:%SZ}",
            "namespace": namespace or None,
            "owner": owner or None,
            "reason": reason,
            "message": decision.message,
            "needs_person": reason.needs_person,
        }
        print(json.dumps(line, separators=(",", ":")), flush=True)

    def is_standing(self, reason: Reason) -> bool:
        return reason in self._for_a_person.values()

    def review(self, jobs: Iterable[Job], *, breaker_open: bool) -> None:
        """A call for a person stands until its job works again or has gone."""
        unwell = {job.owner for job in jobs if job.troubled or job.status is Status.UNKNOWN}
        standing: dict[str | None, Reason] = {
            key: why for key, why in self._for_a_person.items() if key in unwell
        }
        if breaker_open:
            standing[None] = Reason.BREAKER_OPENED
        self._for_a_person = standing

    def collect(self) -> Iterator[Metric]:
        counts = CounterMetricFamily("poll_pipeline_recovery_decisions", "Decisions made.", labels=["reason"])
        for reason in Reason:
            counts.add_metric([reason.value], self._counts[reason])
        calls = GaugeMetricFamily(
            "poll_pipeline_recovery_needs_person",
            "1 for each thing that recovery has left to a person.",
            labels=["namespace", "owner", "reason"],
        )
        for key, reason in self._for_a_person.items() if self.leading() else ():
            calls.add_metric([*_split(key), reason.value], 1)
        yield from (counts, calls)

    def _post(self, event: Json) -> None:
        path = resource_path(event["regarding"]["namespace"], "events", group="events.k8s.io/v1")
        try:
            self._kube.request("POST", path, body=event)
        except ApiError as error:
            # A conflict means that an earlier try did arrive.
            if error.status != 409:
                passing = error.status in (0, 401, 429) or error.status >= 500
                raise DeliveryError(f"cannot record a decision as an Event: {error}", retry=passing) from None


def _split(key: str | None) -> tuple[str, str]:
    namespace, _, owner = (key or "").partition("/")
    return namespace, owner


def _event(decision: Decision, subject: Json, now: datetime) -> Json:
    note = printable(f"{decision.owner}: {decision.message}" if decision.owner else decision.message)
    return {
        "metadata": {"name": f"recovery.{uuid.uuid4().hex}"},
        "regarding": subject,
        "eventTime": f"{now:%Y-%m-%dT%H:%M:%S.%fZ}",
        "type": "Warning" if decision.reason.needs_person or decision.reason in _SETBACKS else "Normal",
        "action": "Recover",
        "reason": f"Recovery{decision.reason.title().replace('-', '')}",
        "note": note.encode()[:_LONGEST_NOTE].decode(errors="ignore"),
        "reportingController": "poll-pipeline/controller",
        "reportingInstance": "leader",
    }
