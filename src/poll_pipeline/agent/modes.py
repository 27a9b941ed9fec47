"""The pods that each mode watches."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from poll_pipeline.agent.options import Options
from poll_pipeline.errors import UsageError
from poll_pipeline.kube.client import Kube
from poll_pipeline.kube.feed import PodFeed
from poll_pipeline.settings import Settings
from poll_pipeline.sources.pod_exec import exec_machine
from poll_pipeline.sources.pod_source import PodSource
from poll_pipeline.sources.source import Source, Targets
from poll_pipeline.verdict import Verdict


class AgentTargets(Targets, Protocol):
    @property
    def feed(self) -> PodFeed | None: ...


class ExecTargets:
    def __init__(self, kube: Kube, namespace: str | None, selector: str, settings: Settings) -> None:
        self._connect = partial(exec_machine, kube)
        self._settings = settings
        self.feed = PodFeed(kube, namespace, labels=selector)
        self.feed.list_first()
        self.feed.start()

    def arrivals(self) -> Sequence[Source]:
        return [
            PodSource(
                f"exec {record.pod.uid}", self.feed, record, self._connect, self._settings, endless=True
            )
            for record in self.feed.take_arrivals()
        ]

    def outcome(self, last_verdicts: Sequence[Verdict]) -> None:
        """More pods may always come."""

    def close(self) -> None:
        self.feed.stop()


def fleet_targets(kube: Kube, options: Options, settings: Settings) -> AgentTargets:
    """The targets of a node or an exec agent."""
    scope = options.scope(kube.namespace)
    if options.mode == "exec":
        return ExecTargets(kube, scope, options.selector, settings)
    if options.node is None:
        raise UsageError("node mode needs the node's name in the variable NODE_NAME")
    from poll_pipeline.sources.node import NodeTargets

    return NodeTargets(kube, options.node, scope, options.selector, settings)


def sidecar_targets(kube: Kube | None, options: Options, settings: Settings) -> AgentTargets:
    from poll_pipeline.sources.sidecar import SidecarTargets

    namespace = options.own_namespace or options.namespace or (kube.namespace if kube else "default")
    return SidecarTargets(kube, namespace, options.holder, settings)
