"""The Lease that lists the hashes of the controllers' keys, each with the time until which it is good."""

import time
from http import HTTPStatus

from poll_pipeline.kube.client import ApiError, Kube, resource_path
from poll_pipeline.kube.leases import LeaseName

_NAME = "poll-pipeline-controller-keys"
_LABEL = "poll-pipeline/controller-keys"
_PREFIX = "poll-pipeline/key-"
# A controller that keeps restarting must not fill the Lease. One whose key is pushed out adds it again.
_MAX_KEYS = 32


def read_key_hashes(kube: Kube, namespace: str) -> dict[str, float]:
    # An agent may list Leases, but not get one.
    leases = kube.get(_leases(namespace), {"labelSelector": _LABEL})["items"]
    return {
        name.removeprefix(_PREFIX): float(until)
        for lease in leases
        if lease["metadata"]["name"] == _NAME
        for name, until in lease["metadata"].get("annotations", {}).items()
        if name.startswith(_PREFIX) and until.isdecimal()
    }


def add_key_hash(kube: Kube, namespace: str, key_hash: str, good_until: float) -> None:
    """Each key has an annotation of its own, so replicas that write at once lose nothing."""
    known = read_key_hashes(kube, namespace)
    newest = sorted(known, key=known.__getitem__)[-_MAX_KEYS + 1 :]
    stale = {_PREFIX + old: None for old in known if old not in newest or known[old] < time.time()}
    metadata = {"name": _NAME, "labels": {_LABEL: "true"}}
    if not known:
        try:
            kube.request("POST", _leases(namespace), body={"metadata": metadata})
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
    annotations = stale | {_PREFIX + key_hash: str(int(good_until))}
    kube.patch(LeaseName(namespace, _NAME).path, {"metadata": metadata | {"annotations": annotations}})


def _leases(namespace: str) -> str:
    return resource_path(namespace, "leases", group="coordination.k8s.io/v1")
