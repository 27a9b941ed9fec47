"""Reading the scenario that a user names."""

from pathlib import Path

from poll_pipeline.errors import UsageError
from poll_pipeline.simulation.cluster.scenario import BUILT_IN, Scenario
from poll_pipeline.userfiles import read_model


def read_scenario(name: str) -> Scenario:
    path = BUILT_IN.get(name, Path(name))
    if not path.exists():
        raise UsageError(f"{name!r} is neither a file nor a built-in scenario ({', '.join(BUILT_IN)}).")
    return read_model(Scenario, path)
