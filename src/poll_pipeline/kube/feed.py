"""Keeps a set of pods up to date. A crash can show for only a second, so polling would miss it."""

import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from poll_pipeline.kube.client import ApiError, Kube, Query, forbidden, list_pages, refusal, resource_path
from poll_pipeline.model.pod import Json, Pod
from poll_pipeline.util.errors import UsageError
from poll_pipeline.util.loops import Loop

_WATCH_SECONDS = 300
_POLL_SECONDS = 1.0
_LONGEST_BACK_OFF = 8.0
# A listing costs a busy server far more than a watch, so a throttled watch falls back on one only after this long.
_LONGEST_THROTTLE = 30.0


class Selection(NamedTuple):
    namespace: str | None
    labels: str | None


@dataclass(slots=True)
class PodRecord:
    """The feed updates it in place, and it keeps the pod's last state after the pod has gone."""

    pod: Pod
    # The last state in which nothing had begun to remove the pod.
    undisturbed: Pod | None = None
    # It was deleted, or no longer matches the selector.
    gone: bool = False
    # The kubelet's last step in a deletion moves the pod's own time stamp to after the exit.
    first_disruption: tuple[str, float | None] | None = None

    @property
    def disruption(self) -> tuple[str, float | None] | None:
        return self.first_disruption or self.pod.disruption


class PodFeed:
    """The client's own Watch never lists again after its version expires, so this does the list and watch."""

    def __init__(
        self,
        kube: Kube,
        namespace: str | None,
        *,
        name: str | None = None,
        labels: str | None = None,
        fields: str | None = None,
        keep: Callable[[Json], Pod | None] = Pod,
        listings: Sequence[Selection] = (),
    ) -> None:
        """`keep` makes what is held of each pod, if anything, for a reader of thousands that needs little of each.

        `listings` find every pod that is kept, where that is far fewer than the watch brings.
        """
        self._listings = listings or [Selection(namespace, labels)]
        self._keep = keep
        self.kube = kube
        self._namespace = namespace
        self._name = name
        self._path = resource_path(namespace, "pods")
        self._query: Query = {
            "labelSelector": labels,
            "fieldSelector": f"metadata.name={name}" if name else fields,
        }
        self._changed = threading.Condition()
        self._records: dict[str, PodRecord] = {}
        self._arrivals: list[PodRecord] = []
        self._version: str | None = None
        self._loop = Loop("pod watch", self._follow)
        self._connection: socket.socket | None = None
        self._pause = _POLL_SECONDS
        # By the monotonic clock: the end of the wait that the server asked for, and when it began to throttle.
        self._not_before = 0.0
        self._throttled_since: float | None = None
        self._logged_trouble: str | None = None
        self.synced = False
        # Rises with each change to the records.
        self.changes = 0
        # Why the records may be out of date.
        self.error: ApiError | None = None

    def records(self) -> list[PodRecord]:
        with self._changed:
            return list(self._records.values())

    def take_arrivals(self) -> list[PodRecord]:
        """The pods first seen since the last call, even those that have gone again."""
        with self._changed:
            arrivals, self._arrivals = self._arrivals, []
            return arrivals

    def wait_until(self, condition: Callable[[], bool], timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout)

    def refresh(self) -> None:
        """List the pods now. A failure is kept in `error`."""
        try:
            self._list()
            self.synced, self.error = True, None
        except ApiError as error:
            self._version, self.error = None, error
            self._not_before = time.monotonic() + error.retry_after

    def log_new_trouble(self) -> None:
        trouble = str(self.error) if self.error else None
        if trouble and trouble != self._logged_trouble:
            logging.getLogger(__name__).warning("cannot list the pods: %s", trouble)
        self._logged_trouble = trouble

    def list_first(self) -> None:
        """A bad selector or a missing permission is the user's to fix at once. An outage is waited out."""
        self.refresh()
        if self.error and self.error.status == HTTPStatus.FORBIDDEN:
            raise forbidden("pods", self._namespace, self.error)
        if self.error and self.error.is_refusal:
            raise UsageError(f"cannot list the pods: {self.error}")

    def start(self) -> None:
        self._loop.start()

    def stop(self) -> None:
        """The watch ends at once, and not with its next event, so that it does not overlap a successor's."""
        self._loop.stop()
        if connection := self._connection:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _note_connection(self, connection: socket.socket) -> None:
        self._connection = connection
        if self._loop.stopped.is_set():
            self.stop()

    def _follow(self) -> float:
        """One listing or one watch. Whoever may not watch, polls."""
        if (wait := self._not_before - time.monotonic()) > 0:
            return wait
        if self._version is None:
            self._throttled_since = None
            self.refresh()
            self._pause = min(self._pause * 2, _LONGEST_BACK_OFF) if self.error else _POLL_SECONDS
            return 0.0 if self._version else self._pause
        resumable = False
        try:
            self._watch()
            resumable = True
        except ApiError as error:
            if error.status == 429 or error.retry_after:
                resumable = self._note_throttle(error)
        finally:
            # Whatever else broke the watch may have cost an event, which only a new listing makes up for.
            self._version = self._version if resumable else None
        return 0.1 if resumable else _POLL_SECONDS

    def _watch(self) -> None:
        """Follow one watch to its end."""
        query = {**self._query, "resourceVersion": self._version}
        for event in self.kube.events(self._path, query, _WATCH_SECONDS, self._note_connection):
            if self._loop.stopped.is_set():
                return
            if event["type"] == "ERROR":
                raise refusal(event["object"].get("code", 0), json.dumps(event["object"]).encode())
            self._version, self._throttled_since = event["object"]["metadata"]["resourceVersion"], None
            if event["type"] != "BOOKMARK":
                self._update(event["object"], gone=event["type"] == "DELETED")
        self._throttled_since = None

    def _note_throttle(self, error: ApiError) -> bool:
        """Put the next request off, and return whether it can be a watch that takes up from here."""
        now = time.monotonic()
        self._throttled_since = since = self._throttled_since or now
        # To wait as long again as it has lasted doubles the pause each time.
        self._not_before = now + max(error.retry_after, _POLL_SECONDS, min(now - since, _LONGEST_BACK_OFF))
        if self._not_before - since <= _LONGEST_THROTTLE:
            return True
        self.error = error
        return False

    def _list(self) -> None:
        try:
            listed = self._list_pages()
        except ApiError as error:
            if error.status != 403 or self._name is None:
                raise
            listed = self._get_by_name(self._name)
        for record in self.records():
            if record.pod.uid not in listed:
                self._update(record.pod.raw, gone=True)

    def _list_pages(self) -> set[str]:
        listed, versions = set(), []
        for namespace, labels in self._listings:
            path, query = resource_path(namespace, "pods"), {**self._query, "labelSelector": labels}
            for page in list_pages(self.kube, path, query):
                listed |= {self._update(pod) for pod in page["items"]}
            versions.append(page["metadata"]["resourceVersion"])
        # From the earliest, the watch misses nothing that happened between two listings.
        self._version = versions[0]
        return listed

    def _get_by_name(self, name: str) -> set[str]:
        self._version = None
        try:
            return {self._update(self.kube.get(resource_path(self._namespace, "pods", name)))}
        except ApiError as error:
            if error.status != 404:
                raise
            return set()

    def _update(self, raw: Json, *, gone: bool = False) -> str:
        raw["metadata"].pop("managedFields", None)
        uid: str = raw["metadata"]["uid"]
        pod = self._keep(raw)
        with self._changed:
            if pod is None:
                if uid not in self._records:
                    return uid
                pod, gone = self._records[uid].pod, True
            if uid not in self._records:
                self._records[uid] = PodRecord(pod)
                self._arrivals.append(self._records[uid])
            record = self._records.pop(uid) if gone else self._records[uid]
            if pod.disruption is None:
                record.undisturbed, record.first_disruption = pod, None
            else:
                record.first_disruption = record.first_disruption or pod.disruption
            record.pod, record.gone = pod, gone
            self.changes += 1
            self._changed.notify_all()
        return uid
