"""Renews the agent's Lease, for as long as its loop is well."""

import logging
import threading
import time
from collections.abc import Callable

from poll_pipeline.kube.client import ApiError, Kube
from poll_pipeline.kube.leases import LeaseName, delete_leases, renew_lease

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 5.0
_ABANDONED_SECONDS = 86400.0
# All of an object's annotations must fit in 256 KiB.
_MOST_VOUCHERS = 5000


class Heartbeat:
    def __init__(self, kube: Kube, name: LeaseName, holder: str, interval: float) -> None:
        self.name = name
        # The stalls that the Lease's last holder stood by. None until the Lease has been reached.
        self.inherited: frozenset[str] | None = None
        self._kube = kube
        self._holder = holder
        self._interval = interval
        self._vouchers: frozenset[str] | None = None
        self._wake = threading.Event()
        self._failing = False

    def start(self, address: str | None, healthy: Callable[[], bool]) -> None:
        """Returns after a first try, so that no annotation names a Lease that is yet to be made."""
        self._renew(address)
        threading.Thread(target=self._run, args=(address, healthy), name="lease", daemon=True).start()

    def vouch(self, vouchers: frozenset[str]) -> None:
        vouchers = frozenset(sorted(vouchers)[:_MOST_VOUCHERS])
        before, self._vouchers = self._vouchers or self.inherited or frozenset(), vouchers
        if vouchers and vouchers != before:
            self._wake.set()

    def _run(self, address: str | None, healthy: Callable[[], bool]) -> None:
        try:
            delete_leases(self._kube, self.name.namespace, expired_before=time.time() - _ABANDONED_SECONDS)
        except ApiError as error:
            _log.warning("cannot clear away old Leases: %s", error)
        while True:
            self._wake.wait(min(self._interval, _RETRY_SECONDS) if self._failing else self._interval)
            self._wake.clear()
            if healthy():
                self._renew(address)

    def _renew(self, address: str | None) -> None:
        try:
            lease = renew_lease(
                self._kube,
                self.name,
                holder=self._holder,
                interval=self._interval,
                address=address,
                vouchers=None if self.inherited is None else self._vouchers,
            )
        except ApiError as error:
            if not self._failing:
                _log.warning("cannot renew the Lease %s/%s: %s", self.name.namespace, self.name.lease, error)
            self._failing = True
            return
        self._failing = False
        if self.inherited is None:
            self.inherited = lease.vouchers
