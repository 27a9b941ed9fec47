"""Tells each receiver what it has not yet heard of a workload."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from poll_pipeline.agent.changes import gist, headline, is_starting
from poll_pipeline.agent.options import digest
from poll_pipeline.agent.shield import ShieldedSource
from poll_pipeline.kube.client import Kube
from poll_pipeline.kube.leases import LeaseName
from poll_pipeline.published import Publication, read_publication
from poll_pipeline.settings import Settings
from poll_pipeline.sinks.annotation import annotate
from poll_pipeline.sinks.events import post_event, post_status_event
from poll_pipeline.sinks.outbox import DeliveryError, Outbox
from poll_pipeline.sinks.webhook import Webhook
from poll_pipeline.state import StateStore
from poll_pipeline.verdict import Status, Verdict

# A tenant must not be able to flood the cluster with Events through the agent.
_MOST_WARNINGS = 20
_WARNING = "warning "
# A tick of a large exec agent prints a line for each pod at once.
_LINES_KEPT = 5000


class Receivers:
    """Everyone who listens to the agent. Without `api`, nothing is written to the API server."""

    def __init__(self, settings: Settings, api: tuple[Kube, LeaseName] | None) -> None:
        self.api = api
        self.repair_after = settings.lease_interval
        # Those that hear of each change of headline, by the name of their outbox.
        self.news: dict[str, Callable[[Verdict, str], None]] = {}
        if api:
            self.news["event"] = partial(post_status_event, api[0])
        if settings.webhook_url:
            self.news["webhook"] = Webhook(settings.webhook_url, settings.webhook_secret).post
        self.outboxes = {"stdout": Outbox("stdout", capacity=_LINES_KEPT)}
        self.outboxes |= {name: Outbox(name) for name in (*self.news, *(["annotation"] if api else []))}

    def print(self, verdict: Verdict) -> None:
        self.outboxes["stdout"].put(None, partial(_write_line, verdict))

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for outbox in self.outboxes.values():
            outbox.close(max(0.0, deadline - time.monotonic()))


class Herald:
    """One for each workload. Only what has arrived is stored, so a successor sends what had not."""

    def __init__(self, receivers: Receivers, source: ShieldedSource, store: StateStore | None) -> None:
        self._receivers = receivers
        self._source = source
        self._store = store
        self._lock = threading.Lock()
        found = read_publication(source.pod) if source.pod else None
        self.predecessor = found.verdict if found else None
        told = store.recall_told(source) if store else None
        if told is None:
            # A tenant who forges this can silence only the news of that one pod, and no metric.
            heard = found and not is_starting(found.verdict)
            told = dict.fromkeys(receivers.news, headline(found.verdict)) if found and heard else {}
        self._delivered, self._queued = told, dict(told)
        self._published = _essence(found)
        self._published_at = -math.inf

    @property
    def has_spoken(self) -> bool:
        """Whether this agent or an earlier one has had a word on the workload."""
        return bool(self._queued or self._published)

    def has_told(self, verdict: Verdict) -> bool:
        return headline(verdict) in self._queued.values()

    def announce(self, verdict: Verdict) -> None:
        news = headline(verdict)
        delivery = digest(verdict.workload.uid, news, verdict.time.isoformat())
        for name, send in self._receivers.news.items():
            # That a new pod starts and runs is what everybody expects.
            if name not in self._queued and (is_starting(verdict) or verdict.status is Status.RUNNING):
                if not is_starting(verdict):
                    self._queued[name] = news
                    self._record(name, news)
            elif self._queued.get(name) != news:
                self._queued[name] = news
                self._receivers.outboxes[name].put(
                    self._source.key, partial(send, verdict, delivery), partial(self._record, name, news)
                )

    def publish(self, verdict: Verdict) -> None:
        """Annotate the pod on a change, and now and then mend an annotation that someone has altered."""
        pod = self._source.pod
        if self._receivers.api is None or pod is None:
            return
        kube, lease = self._receivers.api
        publication = Publication(verdict, lease)
        wanted = _essence(publication)
        if wanted == self._published:
            lately = time.monotonic() - self._published_at < self._receivers.repair_after
            if lately or _essence(read_publication(pod)) == wanted:
                return
        self._published, self._published_at = wanted, time.monotonic()
        self._receivers.outboxes["annotation"].put(
            pod.uid, partial(annotate, kube, publication), supersede=True
        )

    def warn_of_annotations(self, verdict: Verdict) -> None:
        if self._receivers.api is None:
            return
        for warning in self._source.warnings:
            delivery = digest(verdict.workload.uid, warning)
            name = _WARNING + delivery
            if name in self._queued or sum(n.startswith(_WARNING) for n in self._queued) >= _MOST_WARNINGS:
                continue
            self._queued[name] = ""
            post = partial(post_event, self._receivers.api[0], verdict, delivery)
            self._receivers.outboxes["event"].put(
                self._source.key,
                partial(post, reason="BadAnnotation", message=warning, warning=True),
                partial(self._record, name, ""),
            )

    def forget(self) -> None:
        with self._lock:
            store, self._store = self._store, None
            if store:
                store.forget(self._source)

    def _record(self, name: str, news: str) -> None:
        with self._lock:
            self._delivered[name] = news
            if self._store:
                self._store.save_told(self._source, self._delivered)


def _essence(publication: Publication | None) -> tuple[object, ...] | None:
    return (publication.agent, *gist(publication.verdict)) if publication else None


def _write_line(verdict: Verdict) -> None:
    # Past Python's buffer, whose lock a write to a full pipe would still hold at exit.
    line = f"{verdict.to_json()}\n".encode()
    try:
        while line:
            line = line[os.write(sys.stdout.fileno(), line) :]
    except OSError as error:
        raise DeliveryError(f"cannot write to standard output: {error.strerror}", retry=False) from None
