import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from poll_pipeline.cli.options import (
    DEFAULT_ADDRESS,
    DEFAULT_SELECTOR,
    AllNamespaces,
    Config,
    Context,
    Kubeconfig,
    Listen,
    Namespace,
    Selector,
)

if TYPE_CHECKING:
    from poll_pipeline.controller.view import DutyMaker


def controller(
    listen: Listen = DEFAULT_ADDRESS,
    selector: Selector = DEFAULT_SELECTOR,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    config: Config = None,
    policy: Annotated[
        Path | None, Option(metavar="FILE", help="The recovery policy, in YAML. Default: no recovery.")
    ] = None,
    recovery_state: Annotated[
        str, Option(metavar="NAME", help="The ConfigMap in which recovery keeps its counts.")
    ] = "poll-pipeline-recovery",
) -> None:
    """Run the controller: it judges gangs, and serves the whole fleet's verdicts."""
    from poll_pipeline.agent.logs import log_as_json
    from poll_pipeline.agent.termination import Termination

    termination = Termination()
    log_as_json()

    from poll_pipeline.agent.options import Options
    from poll_pipeline.controller.serving import serve_controller
    from poll_pipeline.settings import load_settings

    duties: list[DutyMaker] = []
    if policy:
        from poll_pipeline.controller.recovery.duty import recovery
        from poll_pipeline.recovery.policy import Policy
        from poll_pipeline.userfiles import read_model

        duties.append(recovery(read_model(Policy, policy), recovery_state))
    options = Options(
        mode="controller",
        listen=listen,
        selector=selector or "",
        namespace=namespace,
        all_namespaces=all_namespaces,
        kubeconfig=kubeconfig,
        context=context,
    )
    serve_controller(options, load_settings(config), termination, duties)
    # Python would wait for the threads that are still calling agents.
    os._exit(0)
