import logging
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from poll_pipeline.cli.options import (
    DEFAULT_ADDRESS,
    DEFAULT_SELECTOR,
    AllNamespaces,
    Config,
    Context,
    Interval,
    Kubeconfig,
    Listen,
    Namespace,
    Selector,
    StallAfter,
)


class Mode(StrEnum):
    NODE = "node"
    SIDECAR = "sidecar"
    EXEC = "exec"


def serve(
    mode: Annotated[Mode, Option(help="Read the node's /proc, share a pod, or exec into pods.")],
    listen: Listen = DEFAULT_ADDRESS,
    selector: Selector = DEFAULT_SELECTOR,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    stall_after: StallAfter = None,
    interval: Interval = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep history here, so that it outlasts a restart.")
    ] = None,
    config: Config = None,
) -> None:
    """Run the agent: metrics, verdicts over HTTP, Events, annotations and a webhook."""
    from poll_pipeline.agent.logs import log_as_json
    from poll_pipeline.agent.memory import use_one_malloc_arena
    from poll_pipeline.agent.termination import Termination

    # Before the slow imports: a short Job can end while its sidecar is still loading.
    termination = Termination()
    log_as_json()
    use_one_malloc_arena()

    from poll_pipeline.agent.options import Options, forgiving_settings
    from poll_pipeline.agent.serving import serve_fleet, serve_sidecar
    from poll_pipeline.settings import load_settings, surprises

    load, run = (forgiving_settings, serve_sidecar) if mode is Mode.SIDECAR else (load_settings, serve_fleet)
    settings = load(config, stall_after=stall_after, interval=interval, state_dir=state_dir)
    for surprise in surprises(settings):
        logging.getLogger(__name__).warning(surprise)
    options = Options(
        mode=mode.value,
        listen=listen,
        selector=selector or "",
        namespace=namespace,
        all_namespaces=all_namespaces,
        kubeconfig=kubeconfig,
        context=context,
    )
    run(options, settings, termination)
    # Python aborts if it shuts down while a thread is writing to the log, and some threads never end.
    os._exit(0)
