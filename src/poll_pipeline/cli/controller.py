import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from poll_pipeline.cli.incidents import seconds_in
from poll_pipeline.cli.options import Config, ServingOptions, grouped

if TYPE_CHECKING:
    from poll_pipeline.controller.view import LeaderTaskFactory


@grouped
def controller(
    where: ServingOptions,
    config: Config = None,
    policy: Annotated[
        Path | None, Option(metavar="FILE", help="The recovery policy, in YAML. Default: no recovery.")
    ] = None,
    recovery_state: Annotated[
        str, Option(metavar="NAME", help="The ConfigMap in which recovery keeps its counts.")
    ] = "poll-pipeline-recovery",
    incidents: Annotated[
        str | None,
        Option(metavar="NAME", help="Keep incidents in the cluster, as this release's. Default: keep none."),
    ] = None,
    incidents_max_age: Annotated[
        str, Option(metavar="DURATION", help="How long an incident is kept after its end.")
    ] = "30d",
    incidents_max_count: Annotated[
        int, Option(metavar="COUNT", min=1, help="How many incidents are kept in each namespace.")
    ] = 200,
) -> None:
    """Run the controller: it judges gangs, and serves the whole fleet's verdicts."""
    from poll_pipeline.daemon.process import Termination, log_as_json

    termination = Termination()
    log_as_json()

    from poll_pipeline.controller.incidents.archive import Retention
    from poll_pipeline.controller.incidents.task import IncidentTask
    from poll_pipeline.controller.serving import serve_controller
    from poll_pipeline.daemon.options import DaemonOptions
    from poll_pipeline.settings import load_settings

    max_age = seconds_in(incidents_max_age, "--incidents-max-age")
    retention = Retention(incidents, max_age, incidents_max_count) if incidents else None
    tasks: list[LeaderTaskFactory] = [partial(IncidentTask, retention)]
    if policy:
        from poll_pipeline.controller.recovery.task import recovery
        from poll_pipeline.recovery.policy import Policy
        from poll_pipeline.util.user_files import read_model

        tasks.append(recovery(read_model(Policy, policy), recovery_state))
    options = DaemonOptions(mode="controller", **vars(where))
    serve_controller(
        options, load_settings(config), termination, tasks, keeps_incidents=retention is not None
    )
    # Python would wait for the threads that are still calling agents.
    os._exit(0)
