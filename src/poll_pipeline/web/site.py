"""The page's routes. Each shows a caller only the namespaces in which it may get pods."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Generic, NamedTuple, TypeVar

from poll_pipeline.bill.statement import Statement, statement_of, suspects_among
from poll_pipeline.daemon.access import Gatekeeper, Visitor
from poll_pipeline.daemon.messages import Answer, HttpError, Request, plain
from poll_pipeline.daemon.recent import RecentResults
from poll_pipeline.verdict import WORST_FIRST, Status
from poll_pipeline.web.charts import chart_of
from poll_pipeline.web.jobs import JobView, Tone, blind_spots, fleet_totals, jobs_of, rank_grid, tone_of
from poll_pipeline.web.rendering import STATIC_TYPES, render, static_file
from poll_pipeline.web.source import FleetSource, IncidentListing

_T = TypeVar("_T")
_ROWS = 50
# However many people watch, the fleet is gathered no more often.
_KEPT_SECONDS = 2.0
_PERIODS = {"24h": timedelta(days=1), "7d": timedelta(days=7), "30d": timedelta(days=30), "all": None}


class Paged(NamedTuple, Generic[_T]):
    rows: Sequence[_T]
    total: int
    number: int
    last: int


class Site:
    def __init__(
        self, source: FleetSource, gatekeeper: Gatekeeper, kept_seconds: float = _KEPT_SECONDS
    ) -> None:
        self._source = source
        self._gatekeeper = gatekeeper
        self._recent: RecentResults[list[JobView]] = RecentResults(kept_seconds, 1)

    def __call__(self, request: Request) -> Answer:
        match request.route:
            case [""]:
                return self._front(request)
            case ["jobs", namespace, name]:
                self._gatekeeper.require(request, namespace)
                return self._job(request, namespace, name)
            case ["incidents"]:
                return self._incidents(request)
            case ["incidents", namespace, name]:
                self._gatekeeper.require(request, namespace)
                return self._incident(namespace, name)
            case ["static", name] if name in STATIC_TYPES:
                return static_file(name)
        return plain(HTTPStatus.NOT_FOUND)

    def _front(self, request: Request) -> Answer:
        query = _query(request, "namespace", "status", "q", "page")
        if query["status"] not in ("", *Status):
            raise HttpError(HTTPStatus.BAD_REQUEST, f"A status is one of: {', '.join(Status)}.")
        visitor = self._visitor(request, query["namespace"])
        jobs, listing = self._jobs(), self._source.incidents()
        present = {job.namespace for job in jobs} | listing.namespaces
        visible = visitor.among({query["namespace"]} if query["namespace"] else present)
        jobs = [job for job in jobs if job.namespace in visible]
        listing = listing.only(visible)
        bill = _bill("7d", listing)
        text = query["q"].strip().lower()
        found = [
            job
            for job in jobs
            if query["status"] in ("", job.verdict.status) and (not text or job.mentions(text))
        ]
        return render(
            "front.html",
            query=query,
            warning=self._source.warning(),
            namespaces=sorted(present | visible if visitor.may_see(None) else visible),
            statuses=WORST_FIRST,
            totals=fleet_totals(jobs),
            blind_spots=blind_spots(jobs),
            jobs=_paged(found, query["page"]),
            bill=bill,
            incidents=bill.incidents,
            suspects=suspects_among(listing.incidents, listing.bills, datetime.now(UTC).timestamp()),
            problem=listing.problem,
        )

    def _job(self, request: Request, namespace: str, name: str) -> Answer:
        query = _query(request, "pod", "page")
        job = next((job for job in self._jobs() if (job.namespace, job.name) == (namespace, name)), None)
        listed = self._source.incidents().incidents
        incidents = [one for one in listed if (one.namespace, one.owner) == (namespace, name)]
        if job is None:
            return render(
                "gone.html", HTTPStatus.NOT_FOUND, namespace=namespace, name=name, incidents=incidents
            )
        pod = next((pod for pod in job.pods if pod.name == query["pod"]), job.foremost)
        quiet = tone_of(pod.verdict) in (Tone.BAD, Tone.WARN) and pod.verdict.quiet_seconds
        return render(
            "job.html",
            query=query,
            warning=self._source.warning(),
            job=job,
            pod=pod,
            pods=_paged(job.pods, query["page"]),
            cells=rank_grid(job),
            chart=chart_of(self._source.series(pod), pod.verdict.last_progress if quiet else None),
            incidents=incidents,
        )

    def _incidents(self, request: Request) -> Answer:
        query = _query(request, "namespace", "since", "page")
        if (period := query["since"] or "7d") not in _PERIODS:
            raise HttpError(HTTPStatus.BAD_REQUEST, f"`since` is one of: {', '.join(_PERIODS)}.")
        visitor = self._visitor(request, query["namespace"])
        listing = self._source.incidents()
        present = listing.namespaces
        visible = visitor.among({query["namespace"]} if query["namespace"] else present)
        bill = _bill(period, listing.only(visible))
        incidents = bill.incidents
        return render(
            "incidents.html",
            query=query | {"since": period},
            namespaces=sorted(present | visible if visitor.may_see(None) else visible),
            periods=_PERIODS,
            incidents=incidents,
            page=_paged(incidents, query["page"]),
            bill=bill,
            problem=listing.problem,
        )

    def _incident(self, namespace: str, name: str) -> Answer:
        if (incident := self._source.incident(namespace, name)) is None:
            return render("gone.html", HTTPStatus.NOT_FOUND, namespace=namespace, name=name, incidents=())
        chart = chart_of(incident.series, incident.stopped_at)
        return render("incident.html", incident=incident, chart=chart)

    def _visitor(self, request: Request, namespace: str) -> Visitor:
        """A stranger is refused before any work is done for them."""
        visitor = Visitor(self._gatekeeper, request)
        visitor.require([namespace] if namespace else [])
        return visitor

    def _jobs(self) -> list[JobView]:
        return self._recent.get(None, lambda: jobs_of(self._source.pods()))


def _query(request: Request, *names: str) -> dict[str, str]:
    given = request.query(names)
    return {name: given.get(name, [""])[-1] for name in names}


def _bill(period: str, listing: IncidentListing) -> Statement:
    since = (datetime.now(UTC) - span).timestamp() if (span := _PERIODS[period]) else -math.inf
    return statement_of(listing.incidents, listing.bills, since, decimals=1, max_rows=5)


def _paged(rows: Sequence[_T], wanted: str) -> Paged[_T]:
    """A list can shrink under a page that refreshes itself, so a number past the end gives the last."""
    if wanted and not wanted.isdecimal():
        raise HttpError(HTTPStatus.BAD_REQUEST, "`page` is a number.")
    last = max(1, math.ceil(len(rows) / _ROWS))
    number = min(max(1, int(wanted or 1)), last)
    return Paged(rows[(number - 1) * _ROWS : number * _ROWS], len(rows), number, last)
