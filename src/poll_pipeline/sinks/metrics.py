"""Prometheus collectors. Series are made at each scrape, so none outlives its pod's verdict."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from poll_pipeline.sinks.outbox import Outbox
from poll_pipeline.sinks.roster import Roster, Row
from poll_pipeline.verdict import Status, Verdict

_Series = tuple[Row, dict[str, str], float | None]

_GAUGES: dict[str, tuple[str, Callable[[Verdict], float | None]]] = {
    "transfer_wedged": ("1 while a transfer is wedged.", lambda v: v.status is Status.TRANSFER_WEDGED),
    "status_since_timestamp_seconds": ("When the present status began.", lambda v: v.since.timestamp()),
    "quiet_seconds": ("Time since the last progress.", lambda v: v.quiet_seconds),
    "cpu_cores": ("CPU rate of the busiest process.", lambda v: v.evidence.cpu.cores),
    "cpu_floor_cores": ("The CPU rate that counts as work.", lambda v: v.evidence.cpu.floor),
    "network_receive_bytes_per_second": ("Rate received.", lambda v: v.evidence.network.rx_bytes_per_second),
    "network_transmit_bytes_per_second": ("Rate sent.", lambda v: v.evidence.network.tx_bytes_per_second),
}


class VerdictCollector(Collector):
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def collect(self) -> Iterator[Metric]:
        snapshot = self._roster.snapshot()
        rows = snapshot.rows
        yield _gauge(
            "verdict_info",
            "The verdict on a workload.",
            ((row, {"status": row.verdict.status.replace("-", "_")} | _facts(row), 1) for row in rows),
        )
        for name, (meaning, value) in _GAUGES.items():
            yield _gauge(name, meaning, ((row, {}, value(row.verdict)) for row in rows))
        yield _gauge(
            "signal_blind",
            "1 for each signal that cannot be read.",
            ((r, {"signal": name}, 1) for r in rows for name in {b.signal for b in r.verdict.evidence.blind}),
        )
        yield _gauge(
            "advisory",
            "1 for each advisory.",
            ((r, {"advisory": name}, 1) for r in rows for name in {a.name for a in r.verdict.advisories}),
        )
        yield _gauge(
            "gang_joined_timestamp_seconds",
            "When a pod started that looks like a gang's member.",
            ((row, {}, row.joined) for row in rows),
        )
        yield _gauge(
            "last_death_timestamp_seconds",
            "When a workload last died, if it did so lately.",
            ((row, _facts(row), row.ended) for row in snapshot.deaths),
        )
        deaths = CounterMetricFamily("poll_pipeline_deaths", "Deaths seen.", labels=("namespace", "owner"))
        for labels, count in snapshot.death_counts.items():
            deaths.add_metric(labels, count)
        yield deaths


class OutboxCollector(Collector):
    def __init__(self, outboxes: Sequence[Outbox]) -> None:
        self._outboxes = outboxes

    def collect(self) -> Iterator[Metric]:
        sink = ("sink",)
        pending = GaugeMetricFamily("poll_pipeline_deliveries_pending", "Messages that wait.", labels=sink)
        failures = CounterMetricFamily("poll_pipeline_delivery_failures", "Failed attempts.", labels=sink)
        dropped = CounterMetricFamily("poll_pipeline_deliveries_dropped", "Messages given up.", labels=sink)
        for outbox in self._outboxes:
            pending.add_metric([outbox.name], outbox.pending)
            failures.add_metric([outbox.name], outbox.failures)
            dropped.add_metric([outbox.name], outbox.dropped)
        yield from (pending, failures, dropped)


def _facts(row: Row) -> dict[str, str]:
    verdict = row.verdict
    node = verdict.workload.node or ""
    return {
        "reason": verdict.reason,
        "confidence": verdict.confidence.value,
        "node": node,
        "owner": row.owner,
    }


def _gauge(name: str, meaning: str, series: Iterable[_Series]) -> Metric:
    family = GaugeMetricFamily(f"poll_pipeline_{name}", meaning)
    for row, labels, value in series:
        if value is not None:
            where = row.verdict.workload
            place = {"namespace": where.namespace, "pod": where.pod, "container": where.container}
            family.add_sample(family.name, {k: v or "" for k, v in place.items()} | labels, float(value))
    return family
