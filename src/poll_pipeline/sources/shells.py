"""The held shells of one container or machine: one for each kind of probe, opened on first use."""

from collections.abc import Callable

from poll_pipeline.sources.shell import Channel, Shell


class Shells:
    def __init__(self, connect: Callable[[], Channel]) -> None:
        self._connect = connect
        self._shells: dict[str, Shell] = {}

    def named(self, name: str, timeout: float | None = None) -> Shell:
        return self._shells.setdefault(name, Shell(self._connect, timeout))

    def close(self) -> None:
        for shell in list(self._shells.values()):
            shell.close()
