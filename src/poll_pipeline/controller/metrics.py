"""What only the controller knows. It repeats no series of the agents', so no alert is doubled."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from poll_pipeline.controller.picture import Picture
from poll_pipeline.controller.survey import Survey
from poll_pipeline.fleet import GangVerdict
from poll_pipeline.fleet.terms import has_advisory
from poll_pipeline.verdict import Status, Verdict

_Series = tuple[Mapping[str, str | None], float]


class FleetCollector(Collector):
    def __init__(self, survey: Survey, leading: Callable[[], bool]) -> None:
        self._survey = survey
        self._leading = leading

    def collect(self) -> Iterator[Metric]:
        leading, now = self._leading(), time.time()
        yield _gauge("controller_leader", "1 while this controller leads.", [({}, leading)])
        picture = self._survey.picture if leading else Picture()
        entries = picture.entries.values()
        statuses = (_spelt(entry.verdict.status) for entry in entries if not entry.gone)
        lost, unreachable = (entry.lost for entry in entries), (entry.unreachable for entry in entries)
        yield _gauge("fleet_pods", "Watched pods.", _counts("status", statuses))
        yield _gauge("agent_lost_pods", "Pods whose agent is lost.", _counts("lease", lost))
        yield _gauge("agent_unreachable_pods", "Pods whose agent is silent.", _counts("lease", unreachable))
        # No node agent sees a pod that has no node.
        waiting = (entry.pod for entry in entries if not (entry.gone or entry.pod.spec.get("nodeName")))
        yield _gauge(
            "pod_unscheduled",
            "1 for each watched pod that has no node.",
            (({"namespace": pod.namespace, "pod": pod.name}, 1) for pod in waiting),
        )
        # With the time as its value, a query can tell the latest of a gang's series across a takeover.
        yield _gauge(
            "gang_verdict_timestamp_seconds",
            "The verdict on a gang, and when it last held.",
            ((_facts(gang), now) for gang in picture.gangs),
        )
        members = [entry.verdict for entry in entries if entry.spoken_for]
        yield _gauge(
            "gang_member_info",
            "A pod that its gang's verdict speaks for.",
            ((_place(v) | {"gang": v.gang.name, "role": v.gang.role}, 1) for v in members if v.gang),
        )
        yield _gauge(
            "advisory",
            "1 for each advisory.",
            ((_place(v) | {"advisory": "straggler"}, 1) for v in members if has_advisory(v, "straggler")),
        )


def _place(verdict: Verdict) -> dict[str, str | None]:
    where = verdict.workload
    return {"namespace": where.namespace, "pod": where.pod, "container": where.container}


def _spelt(status: Status) -> str:
    return status.replace("-", "_")


def _facts(gang: GangVerdict) -> dict[str, str | None]:
    return {
        "namespace": gang.namespace,
        "gang": gang.name,
        "status": _spelt(gang.status),
        "reason": gang.lead.reason,
        "confidence": gang.lead.confidence,
        "culprit": gang.culprit,
    }


def _counts(label: str, values: Iterable[str | None]) -> Iterator[_Series]:
    return (({label: value}, count) for value, count in Counter(filter(None, values)).items())


def _gauge(name: str, meaning: str, series: Iterable[_Series]) -> Metric:
    family = GaugeMetricFamily(f"poll_pipeline_{name}", meaning)
    for labels, value in series:
        family.add_sample(
            family.name, {label: str(text or "") for label, text in labels.items()}, float(value)
        )
    return family
