"""Puts an agent together, runs it until it is told to stop, and lets it say its last words."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from importlib import metadata
from typing import TypeVar

from prometheus_client import Info, ProcessCollector

from poll_pipeline.agent.heartbeat import Heartbeat
from poll_pipeline.agent.herald import Receivers
from poll_pipeline.agent.loop import Agent
from poll_pipeline.agent.modes import fleet_targets, sidecar_targets
from poll_pipeline.agent.options import Options
from poll_pipeline.agent.termination import Termination
from poll_pipeline.errors import ToolError, UsageError
from poll_pipeline.kube.client import Kube
from poll_pipeline.kube.leases import LeaseName
from poll_pipeline.settings import Settings
from poll_pipeline.sinks.http import HttpServer, Routes, parse_listen
from poll_pipeline.sources.errand import in_background
from poll_pipeline.state import StateStore

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
# Together these stay well inside a pod's default grace period of 30 s.
_EXIT_REPORT_SECONDS, _LAST_TICK_SECONDS, _LAST_DELIVERY_SECONDS = 5.0, 3.0, 5.0
_SECOND_TRY_SECONDS = 30.0


def serve_fleet(options: Options, settings: Settings, termination: Termination) -> None:
    """A node or an exec agent. One that is set up wrongly fails at once, where an operator sees it."""
    host, _ = address = parse_listen(options.listen)
    kube = Kube(options.kubeconfig, options.context, settings.probe_timeout)
    store = _open_store(settings)
    targets = fleet_targets(kube, options, settings)
    lease = LeaseName(options.own_namespace or kube.namespace, options.lease(options.scope(kube.namespace)))
    heartbeat = Heartbeat(kube, lease, options.holder, settings.lease_interval)
    receivers = Receivers(settings, (kube, lease))
    agent = Agent(targets, settings, receivers, store, heartbeat)
    server = _listen(agent, options, address)
    heartbeat.start(options.address(host, server.port), agent.healthy)
    _run(agent, receivers, termination, await_exit=False)


def serve_sidecar(options: Options, settings: Settings, termination: Termination) -> None:
    """A sidecar that exits is restarted, and marks its pod as failing. So it does without what it lacks."""
    kube = _or_none(
        "the API server", partial(Kube, options.kubeconfig, options.context, settings.probe_timeout)
    )
    store = _or_none("stored history", partial(_open_store, settings))
    while not (targets := _or_none("verdicts, for now", partial(sidecar_targets, kube, options, settings))):
        if termination.wait(_SECOND_TRY_SECONDS):
            return
    receivers = Receivers(settings, None)
    agent = Agent(targets, settings, receivers, store)
    _or_none("HTTP", lambda: _listen(agent, options, parse_listen(options.listen)))
    _run(agent, receivers, termination, await_exit=True)


def _run(agent: Agent, receivers: Receivers, termination: Termination, *, await_exit: bool) -> None:
    stop = threading.Event()

    def watch() -> None:
        with agent.watcher:
            agent.run(stop)
            if await_exit:
                # The kubelet stops a sidecar just before it reports the exit that was the reason.
                agent.await_exit(_EXIT_REPORT_SECONDS)
                agent.tick()

    watching = in_background(watch)
    termination.wait()
    stop.set()
    wait([watching], _LAST_TICK_SECONDS + (_EXIT_REPORT_SECONDS if await_exit else 0))
    receivers.close(_LAST_DELIVERY_SECONDS)


def _listen(agent: Agent, options: Options, address: tuple[str, int]) -> HttpServer:
    identity = {
        "mode": options.mode,
        "node": options.node or "",
        "version": metadata.version("poll-pipeline"),
    }
    Info("poll_pipeline_agent", "The agent itself.", registry=agent.registry).info(identity)
    ProcessCollector(registry=agent.registry)
    server = HttpServer(address, Routes(agent.roster, agent.registry, agent.healthy, agent.ready))
    _log.info("listening", extra=identity | {"port": server.port})
    return server


def _open_store(settings: Settings) -> StateStore | None:
    if settings.state_dir is None:
        return None
    store = StateStore(settings.state_dir)
    store.prune()
    return store


def _or_none(what: str, make: Callable[[], _T]) -> _T | None:
    try:
        return make()
    except Exception as error:
        unforeseen = not isinstance(error, UsageError | ToolError)
        _log.warning("%s; going on without %s", error, what, exc_info=unforeseen)
        return None
