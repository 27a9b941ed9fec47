"""A liveness watchdog for ML training pods. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from poll_pipeline.api import check, watch
    from poll_pipeline.settings import Settings
    from poll_pipeline.verdict import Status, Verdict

__all__ = ["Settings", "Status", "Verdict", "check", "watch"]

_HOMES = {"Settings": "settings", "Status": "verdict", "Verdict": "verdict", "check": "api", "watch": "api"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for pydantic.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
