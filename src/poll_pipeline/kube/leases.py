"""The Lease by which an agent shows that it is alive, and where it can be asked."""

import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from pydantic import Field

from poll_pipeline.kube.client import ApiError, Kube, resource_path
from poll_pipeline.pod import Json, seconds

_GROUP = "coordination.k8s.io/v1"
_LABEL = "poll-pipeline/agent"
_ADDRESS = "poll-pipeline/address"
_VOUCHERS = "poll-pipeline/stalls"
_MISSED_RENEWALS = 3
_PAGE = 250

_Name = Annotated[str, Field(pattern=r"^[a-z0-9][-a-z0-9.]*$", max_length=253)]


@dataclass(frozen=True, slots=True)
class LeaseName:
    namespace: _Name
    lease: _Name

    @property
    def path(self) -> str:
        return resource_path(self.namespace, "leases", self.lease, group=_GROUP)


@dataclass(frozen=True, slots=True)
class Lease:
    # Seconds since 1970, by the agent's clock.
    expires: float
    # Like `http://10.0.0.7:9754`.
    address: str | None
    # A digest of each stall that the agent has reported and that still stands.
    vouchers: frozenset[str]


def read_lease(kube: Kube, name: LeaseName) -> Lease | None:
    """None if there is none, or if it is not an agent's."""
    try:
        raw = kube.get(name.path)
    except ApiError as error:
        if error.status == 404:
            return None
        raise
    return _parse(raw) if _LABEL in raw["metadata"].get("labels", {}) else None


def renew_lease(
    kube: Kube,
    name: LeaseName,
    *,
    holder: str,
    interval: float,
    address: str | None,
    vouchers: frozenset[str] | None,
) -> Lease:
    """Renew it, or else create it. With `vouchers` None, those of its last holder stay."""
    annotations = {_ADDRESS: address or ""}
    if vouchers is not None:
        annotations[_VOUCHERS] = " ".join(sorted(vouchers))
    body = {
        "metadata": {"name": name.lease, "labels": {_LABEL: "true"}, "annotations": annotations},
        "spec": {
            "holderIdentity": holder,
            "leaseDurationSeconds": math.ceil(_MISSED_RENEWALS * interval),
            "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        },
    }
    try:
        return _parse(kube.patch(name.path, body))
    except ApiError as error:
        if error.status != 404:
            raise
    return _parse(kube.request("POST", resource_path(name.namespace, "leases", group=_GROUP), body=body))


def delete_leases(kube: Kube, namespace: str, *, expired_before: float) -> None:
    """Remove the Leases of agents that are long gone, as with their nodes."""
    path, token = resource_path(namespace, "leases", group=_GROUP), None
    while True:
        page = kube.get(path, {"labelSelector": _LABEL, "limit": _PAGE, "continue": token})
        for raw in page["items"]:
            if _parse(raw).expires < expired_before:
                # Its agent may have come back since the listing, or another may have been quicker.
                unchanged = {"preconditions": {"resourceVersion": raw["metadata"]["resourceVersion"]}}
                with suppress(ApiError):
                    kube.request("DELETE", LeaseName(namespace, raw["metadata"]["name"]).path, body=unchanged)
        if not (token := page["metadata"].get("continue")):
            return


def _parse(raw: Json) -> Lease:
    spec, annotations = raw.get("spec", {}), raw["metadata"].get("annotations", {})
    return Lease(
        expires=(seconds(spec.get("renewTime")) or 0) + spec.get("leaseDurationSeconds", 0),
        address=annotations.get(_ADDRESS) or None,
        vouchers=frozenset(annotations.get(_VOUCHERS, "").split()),
    )
