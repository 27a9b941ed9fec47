"""Reads Leases for a command: each itself if the user may, or else its copy in the pod's namespace."""

import threading
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from poll_pipeline.kube.client import ApiError, Kube
from poll_pipeline.kube.leases import Lease, LeaseName, read_lease
from poll_pipeline.publishing.tenants.lease_copies import NoCopyError, read_copies

_K = TypeVar("_K")
_T = TypeVar("_T")


class LeaseReader:
    """It remembers every answer, so make one for each look at the cluster."""

    def __init__(self, kube: Kube) -> None:
        self._lease = _remembered(partial(read_lease, kube))
        self._copies = _remembered(partial(read_copies, kube, now=time.time()))
        # One refusal there spares the audit log another for each node.
        self._forbidden_namespaces: set[str] = set()

    def read(self, name: LeaseName, pods_namespace: str) -> Lease | ApiError | None:
        """None if there is no such Lease. A copy has no holder, address or stall digests."""
        if name.namespace not in self._forbidden_namespaces:
            lease = self._lease(name)
            if not _is_forbidden(lease):
                return lease
            self._forbidden_namespaces.add(name.namespace)
        copies = self._copies(pods_namespace)
        return copies if isinstance(copies, ApiError) else copies.get(name, NoCopyError())


def _is_forbidden(answer: object) -> bool:
    return isinstance(answer, ApiError) and answer.status == HTTPStatus.FORBIDDEN


def _remembered(read: Callable[[_K], _T]) -> Callable[[_K], _T | ApiError]:
    """Reads each key once, whichever threads ask, and returns a failure in place of raising it."""
    answers: dict[_K, _T | ApiError] = {}
    locks: dict[_K, threading.Lock] = {}

    def answer(key: _K) -> _T | ApiError:
        with locks.setdefault(key, threading.Lock()):
            if key not in answers:
                try:
                    answers[key] = read(key)
                except ApiError as error:
                    answers[key] = error
            return answers[key]

    return answer
