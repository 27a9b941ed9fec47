"""What a container that has failed left behind: the end of its log, and its memory limit."""

import re
import time
from collections.abc import Callable
from dataclasses import replace

from poll_pipeline.model.pod import Container, Json, Pod, seconds
from poll_pipeline.model.sample import LastLines, Logs, Unreadable
from poll_pipeline.settings import Settings
from poll_pipeline.sources.background_probe import attempt
from poll_pipeline.sources.collect.log_errors import read_last_lines
from poll_pipeline.sources.cursor import Cursor
from poll_pipeline.sources.machine import LogArchive
from poll_pipeline.verdict import Signal

# The last argument asks for the log of the container's last termination, and not of its present state.
OpenLog = Callable[[Pod, Container, bool], LogArchive]

# A tick reads only part of a flood, so this much of what it has passed is read again.
_REREAD_SECONDS = 60.0
_MAX_ATTEMPTS = 3
_QUANTITY = re.compile(r"(\d+(?:\.\d+)?(?:[eE]\d\d?)?)(?:([kKMGTP])(i?)|(m))?")


class LastLinesReader:
    """Reads those of each failed container once."""

    def __init__(self, open_log: OpenLog | None) -> None:
        self._open_log = open_log
        self._container_id: str | None = None
        self._attempts = 0

    def read(
        self, pod: Pod, container: Container, termination: Json | None, cursor: Cursor, settings: Settings
    ) -> LastLines | None:
        if not termination or not termination.get("exitCode"):
            return None
        if (container_id := termination.get("containerID")) != self._container_id:
            self._container_id, self._attempts = container_id, 0
        if self._attempts >= _MAX_ATTEMPTS:
            return None
        self._attempts += 1
        now = time.time()
        ended = seconds(termination.get("finishedAt")) or now
        found: LastLines | Unreadable = LastLines(Logs(), max(0.0, now - ended))
        if (open_log := self._open_log) and Signal.LOGS not in settings.signals_off:
            position = cursor.container_log if cursor.container_id == container_id else None
            since = max(0.0, position.stamp - _REREAD_SECONDS) if position else 0.0
            archive = open_log(pod, container, termination is not container.termination)
            found = attempt(lambda: read_last_lines(archive, since, ended, now, settings))
        if isinstance(found, Unreadable):
            found = LastLines(Logs(unreadable=found), max(0.0, now - ended))
        else:
            self._attempts = _MAX_ATTEMPTS
        return replace(found, memory_limit=_memory_limit(container))


def _memory_limit(container: Container) -> int | None:
    found = _QUANTITY.fullmatch(str(container.spec.get("resources", {}).get("limits", {}).get("memory")))
    if not found:
        return None
    power = -1 if found[4] else " KMGTP".index((found[2] or " ").upper())
    return round(float(found[1]) * float(1024 if found[3] else 1000) ** power)
