"""Reading the scenario and the policy that a user names."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from poll_pipeline.errors import UsageError
from poll_pipeline.recovery.policy import Policy
from poll_pipeline.simulation.cluster.scenario import BUILT_IN, Scenario
from poll_pipeline.userfiles import explain, read_mapping

_Model = TypeVar("_Model", bound=BaseModel)


def read_scenario(name: str) -> Scenario:
    path = BUILT_IN.get(name, Path(name))
    if not path.exists():
        raise UsageError(f"{name!r} is neither a file nor a built-in scenario ({', '.join(BUILT_IN)}).")
    return _read(Scenario, path)


def read_policy(path: Path | None) -> Policy:
    return Policy() if path is None else _read(Policy, path)


def _read(model: type[_Model], path: Path) -> _Model:
    try:
        return model.model_validate(read_mapping(path))
    except ValidationError as error:
        raise UsageError(f"{path}: {explain(error)}") from error
