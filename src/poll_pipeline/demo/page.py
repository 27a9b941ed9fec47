"""The demo's processes as a fleet, for the page."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from poll_pipeline.daemon.access import Gatekeeper
from poll_pipeline.daemon.http import HttpServer
from poll_pipeline.model.series import Series, SeriesRecorder
from poll_pipeline.settings import Settings
from poll_pipeline.verdict import Verdict
from poll_pipeline.web.site import Site
from poll_pipeline.web.source import IncidentListing, JobPod


class DemoFleet:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._pods: dict[str, JobPod] = {}
        self._recorders: dict[str, SeriesRecorder] = defaultdict(SeriesRecorder)

    def take(self, job: str, verdict: Verdict) -> None:
        workload = replace(verdict.workload, namespace="demo", pod=verdict.workload.name)
        with self._lock:
            self._pods[job] = JobPod(replace(verdict, workload=workload), job)
            self._recorders[job].add(verdict)

    def pods(self) -> list[JobPod]:
        with self._lock:
            return list(self._pods.values())

    def warning(self) -> None:
        return None

    def present_verdicts(self, pods: object) -> dict[tuple[str, str], Verdict]:
        return {}

    def series(self, pod: JobPod) -> Series:
        with self._lock:
            return self._recorders[pod.job].series(self._settings)

    def incidents(self) -> IncidentListing:
        return IncidentListing(problem="Incidents are kept in a cluster, so the demo has none.")

    def incident(self, namespace: str, name: str) -> None:
        return None


@contextmanager
def serving_page(settings: Settings) -> Iterator[DemoFleet]:
    fleet = DemoFleet(settings)
    with closing(HttpServer(("127.0.0.1", 0), Site(fleet, Gatekeeper(), kept_seconds=0))) as server:
        print(f"The page is at http://127.0.0.1:{server.port}/ until you press Ctrl-C.\n", file=sys.stderr)
        yield fleet
