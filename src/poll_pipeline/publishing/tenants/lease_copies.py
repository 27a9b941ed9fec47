"""Shows a namespace whether its pods' agents are alive.

An agent's Lease is in a namespace that tenants may not read, and speaks of every tenant on its node. So the
controller copies its expiry, and the steps of a namespace's own pods, to a ConfigMap in that namespace.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from pydantic import TypeAdapter, ValidationError

from poll_pipeline.kube.client import ApiError, Kube, resource_path
from poll_pipeline.kube.configmaps import read_config_map
from poll_pipeline.kube.leases import Lease, LeaseName, StepReport, Time
from poll_pipeline.model.pod import Pod

# The chart lets the controller write this name and no other. Each release has its own key in it.
CONFIG_MAP = "poll-pipeline-agents"


class NoCopyError(ApiError):
    """The Lease is forbidden, and there is no current copy of it."""

    def __init__(self) -> None:
        super().__init__(HTTPStatus.FORBIDDEN, "no controller confirms that its agent is alive")


@dataclass(frozen=True, slots=True)
class LeaseCopies:
    controller: LeaseName
    # When the Leases were read, and when the controller counts as gone if it has not written again.
    time: Time
    expires: Time
    # When each agent's Lease expires, by its name in the controller's namespace. None if it does not exist.
    agents: Mapping[str, Time | None]
    steps: Mapping[str, StepReport]

    def leases(self, now: float) -> dict[LeaseName, Lease | None]:
        """Without those that have run out since they were read, whose agents may have renewed them."""
        found: dict[LeaseName, Lease | None] = {self.controller: Lease(self.expires, None, frozenset())}
        for name, expires in self.agents.items():
            if expires is None or not self.time <= expires < now:
                lease = None if expires is None else Lease(expires, None, frozenset(), steps=self.steps)
                found[LeaseName(self.controller.namespace, name)] = lease
        return found


_COPIES = TypeAdapter(LeaseCopies)


def write_copies(kube: Kube, namespace: str, copies: LeaseCopies, owners: Sequence[Pod]) -> None:
    """Kubernetes deletes the ConfigMap once all its `owners` have gone."""
    key = f"{copies.controller.namespace}.{copies.controller.lease}"
    references = [{"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid} for pod in owners]
    body = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": CONFIG_MAP, "ownerReferences": references},
        "data": {key: _COPIES.dump_json(copies).decode()},
    }
    # RBAC can limit a creation to one name only if it comes as a server-side apply.
    kube.request(
        "PATCH",
        resource_path(namespace, "configmaps", CONFIG_MAP),
        query={"fieldManager": key, "force": "true"},
        body=body,
        content_type="application/apply-patch+yaml",
    )


def read_copies(kube: Kube, namespace: str, now: float) -> dict[LeaseName, Lease | None]:
    """Of all the releases that watch the namespace. Raises ApiError."""
    found = []
    for text in read_config_map(kube, namespace, CONFIG_MAP).data.values():
        with suppress(ValidationError):
            found.append(_COPIES.validate_json(text))
    found.sort(key=lambda copies: copies.time)
    return {name: lease for copies in found for name, lease in copies.leases(now).items()}
