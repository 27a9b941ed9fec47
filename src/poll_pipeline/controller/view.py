"""The fleet as the controller's duties see it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from poll_pipeline.kube.client import Kube
from poll_pipeline.pod import Pod
from poll_pipeline.settings import Settings
from poll_pipeline.verdict import Verdict


class GangKey(NamedTuple):
    namespace: str
    name: str


@dataclass(frozen=True, slots=True)
class Member:
    # Only the fields that `controller.pods` keeps.
    pod: Pod
    # The agent's own answer, as the gang's rules have it; or else what is published, by the lost-agent rule.
    verdict: Verdict
    # The verdict came from the agent itself, and is on the pod's present container.
    confirmed: bool
    # None for a pod that stands alone. While a member's gang is not judged, `verdict.gang` is None.
    gang: GangKey | None


@dataclass(frozen=True, slots=True)
class FleetView:
    # Every watched pod that exists.
    members: tuple[Member, ...]
    # The pods and the Leases are up to date, and each agent that has to be asked has been tried.
    synced: bool
    # Asks the pod's agent now, and matches the pod's uid and container id. The verdict is the agent's
    # own, before the gang's rules. None if there is no such answer, or this controller no longer leads.
    confirm: Callable[[Pod], Verdict | None]
    # The lead can be lost in the middle of a duty, so a duty asks before each write.
    leading: Callable[[], bool] = lambda: True


@dataclass(frozen=True, slots=True)
class Means:
    """What a duty is built with."""

    kube: Kube
    # The controller's own.
    namespace: str
    registry: CollectorRegistry
    settings: Settings
    # The namespace that is watched, or None for all.
    scope: str | None


# While the controller leads, each is called in turn once an interval, on a thread that serves nothing else.
Duty = Callable[[FleetView], None]
DutyMaker = Callable[[Means], Duty]
