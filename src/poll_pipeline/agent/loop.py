"""The agent's loop: a tick of the watcher, and each verdict handed to its workload's case."""

import logging
import threading
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from poll_pipeline.agent.case import Case
from poll_pipeline.agent.heartbeat import Heartbeat
from poll_pipeline.agent.herald import Receivers
from poll_pipeline.agent.modes import AgentTargets
from poll_pipeline.agent.shield import ShieldedSource, ShieldedTargets
from poll_pipeline.engine import History
from poll_pipeline.sample import Unreadable
from poll_pipeline.settings import Settings
from poll_pipeline.sinks.metrics import OutboxCollector, VerdictCollector
from poll_pipeline.sinks.roster import Roster
from poll_pipeline.sources.source import Source
from poll_pipeline.state import StateStore
from poll_pipeline.watcher import Watcher

_log = logging.getLogger(__name__)
# A tick waits for its probes for one interval at most. The rest is for a starved machine.
_LATE_TICKS, _LATE_SECONDS = 4, 60.0


class Agent:
    def __init__(
        self,
        targets: AgentTargets,
        settings: Settings,
        receivers: Receivers,
        store: StateStore | None = None,
        heartbeat: Heartbeat | None = None,
    ) -> None:
        self.roster = Roster(settings.retain)
        self.registry = CollectorRegistry()
        self.registry.register(VerdictCollector(self.roster))
        self.registry.register(OutboxCollector(list(receivers.outboxes.values())))
        self.watcher = Watcher(ShieldedTargets(targets), settings, recall=self._open_case)
        self._meters = _Meters(self.registry)
        self._targets = targets
        self._settings = settings
        self._receivers = receivers
        self._store = store
        self._heartbeat = heartbeat
        self._cases: dict[Source, Case] = {}
        self._ticked_at = time.monotonic()
        self._ready = False
        self._feed_trouble: str | None = None

    def healthy(self) -> bool:
        return time.monotonic() - self._ticked_at < _LATE_TICKS * self._settings.interval + _LATE_SECONDS

    def ready(self) -> bool:
        return self._ready and self.healthy()

    def run(self, stop: threading.Event) -> None:
        while True:
            due = time.monotonic() + self._settings.interval
            try:
                self.tick()
            except Exception:
                _log.exception("a tick failed")
            if stop.wait(max(0.0, due - time.monotonic())):
                return

    def tick(self) -> None:
        started, feed = time.monotonic(), self._targets.feed
        listed = feed is None or feed.synced
        for judged in self.watcher.tick():
            self._meters.probe_time.observe(time.monotonic() - started)
            self._meters.probe_errors.inc(isinstance(judged.sample.readings, Unreadable))
            vouched = self._heartbeat and self._heartbeat.inherited
            try:
                self._cases[judged.source].take(judged, vouched or ())
            except Exception:
                # The workloads that come after this one must still be judged.
                _log.exception("a verdict was not passed on", extra={"workload": judged.source.key})
        self._tidy()
        if self._heartbeat and listed:
            inherited = self._heartbeat.inherited or ()
            vouchers = (case.voucher(inherited) for case in self._cases.values())
            self._heartbeat.vouch(frozenset(filter(None, vouchers)))
        trouble = str(feed.error) if feed and feed.error else None
        if trouble and trouble != self._feed_trouble:
            _log.warning("cannot list the pods: %s", trouble)
        self._feed_trouble = trouble
        self._ticked_at, self._ready = time.monotonic(), listed
        self._meters.last_tick.set_to_current_time()
        self._meters.lag.set(max(0.0, self._ticked_at - started - self._settings.interval))

    def await_exit(self, timeout: float) -> None:
        """Wait until the kubelet has told how the watched containers ended."""
        if feed := self._targets.feed:
            feed.wait_until(lambda: not any(case.is_running() for case in self._cases.values()), timeout)

    def _open_case(self, source: Source) -> History:
        assert isinstance(source, ShieldedSource)
        store = self._store if source.key else None
        self._cases[source] = Case(source, self.roster, self._receivers, store)
        return store.recall(source) if store else History()

    def _tidy(self) -> None:
        now = time.time()
        for source, case in list(self._cases.items()):
            if case.source.withdrawn or case.ended <= now - self._settings.retain:
                self._cases.pop(source).close()
        self.roster.expire(now)
        self._meters.workloads.set(sum(case.ended > now for case in self._cases.values()))


class _Meters:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"poll_pipeline_{name}", meaning, registry=registry)

        self.workloads = gauge("workloads", "Workloads being watched.")
        self.lag = gauge("tick_lag_seconds", "How far the latest tick overran the interval.")
        self.last_tick = gauge("last_tick_timestamp_seconds", "When the latest tick ended.")
        # Left at 0, it would say that a new agent has hung since 1970.
        self.last_tick.set_to_current_time()
        self.probe_errors = Counter("poll_pipeline_probe_errors", "Probes that failed.", registry=registry)
        self.probe_time = Histogram(
            "poll_pipeline_probe_duration_seconds", "From a tick's start to a verdict.", registry=registry
        )
