"""Incidents and GPU bills as custom resources. The record is the resource's `spec`."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from poll_pipeline.bill.record import GpuBill, bill_adapter
from poll_pipeline.kube.client import ApiError, Kube, list_pages, resource_path
from poll_pipeline.model.incident import Incident, incident_adapter, newest_first
from poll_pipeline.model.pod import Json

_log = logging.getLogger(__name__)
_API_GROUP = "poll-pipeline.io"
_API_VERSION = f"{_API_GROUP}/v1"
INCIDENTS, BILLS = "incidents", "gpubills"
_KINDS = {INCIDENTS: "Incident", BILLS: "GpuBill"}
_T = TypeVar("_T")
_PAGE = 100
_FORBIDDEN, _MISSING = 403, 404


class IncidentsUnavailableError(ApiError):
    """`status` is 404 if the cluster lacks the resource's definition, and 403 if the caller lacks the right."""


class StoredIncident(NamedTuple):
    metadata: Json
    # The controller's own notes.
    status: Json
    # None if it was edited into something else.
    incident: Incident | None


def list_incidents(kube: Kube, namespace: str | None) -> list[Incident]:
    """Newest first, of all namespaces if none is given. Raises IncidentsUnavailableError, or another ApiError."""
    return newest_first(stored.incident for stored in list_stored(kube, namespace) if stored.incident)


def get_incident(kube: Kube, namespace: str, name: str) -> Incident | None:
    """None if there is no readable one of that name. Raises as `list_incidents` does."""
    # A plain GET answers 404 both for a missing incident and for a missing definition.
    escaped = name.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
    found = _list(kube, namespace, {"fieldSelector": f"metadata.name={escaped}"})
    return next((stored.incident for stored in found), None)


def list_stored(kube: Kube, namespace: str | None, selector: str | None = None) -> Iterator[StoredIncident]:
    return _list(kube, namespace, {"labelSelector": selector})


def list_bills(kube: Kube, namespace: str | None, selector: str | None = None) -> Iterator[GpuBill]:
    """Raises as `list_incidents` does."""
    found = _list_raw(kube, BILLS, namespace, {"labelSelector": selector})
    return filter(None, (_parse(raw, bill_adapter(), "bill") for raw in found))


def write_incident(kube: Kube, incident: Incident, labels: Mapping[str, str], status: Json) -> None:
    _write(kube, INCIDENTS, labels, {"spec": incident.to_dict(), "status": status})


def write_bill(kube: Kube, bill: GpuBill, labels: Mapping[str, str]) -> None:
    spec = bill_adapter().dump_python(bill, mode="json", exclude_defaults=True)
    _write(kube, BILLS, labels, {"spec": spec | {"schema": bill.schema}})


def delete_stored(kube: Kube, resource: str, namespace: str, name: str) -> None:
    try:
        kube.request("DELETE", _path(resource, namespace, name))
    except ApiError as error:
        if error.status != _MISSING:
            raise


def _write(kube: Kube, resource: str, labels: Mapping[str, str], parts: Json) -> None:
    """Create it, or replace its record. Labels and annotations that others have added stay."""
    namespace, name = parts["spec"]["namespace"], parts["spec"]["name"]
    # A merge patch would drop the record's nulls.
    patch = cast(Json, [{"op": "add", "path": f"/{part}", "value": value} for part, value in parts.items()])
    try:
        path = _path(resource, namespace, name)
        kube.request("PATCH", path, body=patch, content_type="application/json-patch+json")
    except ApiError as error:
        if error.status != _MISSING:
            raise
        metadata = {"name": name, "labels": dict(labels)}
        body = {"apiVersion": _API_VERSION, "kind": _KINDS[resource], "metadata": metadata, **parts}
        kube.request("POST", _path(resource, namespace), body=body)


def _list(kube: Kube, namespace: str | None, query: Mapping[str, str | None]) -> Iterator[StoredIncident]:
    for raw in _list_raw(kube, INCIDENTS, namespace, query):
        yield StoredIncident(
            raw["metadata"], raw.get("status", {}), _parse(raw, incident_adapter(), "incident")
        )


def _list_raw(
    kube: Kube, resource: str, namespace: str | None, query: Mapping[str, str | None]
) -> Iterator[Json]:
    try:
        for page in list_pages(kube, _path(resource, namespace), query, _PAGE):
            yield from page["items"]
    except ApiError as error:
        # No role can hold a right to a resource that was never defined, so a tenant is refused first.
        if error.status == _MISSING or (error.status == _FORBIDDEN and _is_undefined(kube)):
            why = f"the cluster has no resource {resource}.{_API_GROUP}; the chart adds it with incidents.enabled"
            raise IncidentsUnavailableError(_MISSING, why) from None
        if error.status == _FORBIDDEN:
            raise IncidentsUnavailableError(error.status, str(error)) from None
        raise


def _is_undefined(kube: Kube) -> bool:
    try:
        kube.get(f"/apis/{_API_VERSION}")
    except ApiError as error:
        return error.status == _MISSING
    return False


def _parse(raw: Json, adapter: TypeAdapter[_T], what: str) -> _T | None:
    # Who may see a record is decided by where it is kept, not by what it says of itself.
    place = {field: raw["metadata"][field] for field in ("namespace", "name")}
    try:
        return adapter.validate_python(raw.get("spec", {}) | place)
    except ValidationError:
        _log.warning("the %s %s/%s cannot be read", what, *place.values())
        return None


def _path(resource: str, namespace: str | None, *name: str) -> str:
    return resource_path(namespace, resource, *name, group=_API_VERSION)
