"""How a workload's processes handle their output. Only `doctor` asks, and only these answers leave here."""

import re
from typing import NamedTuple

from poll_pipeline.probes.descriptors import is_file
from poll_pipeline.sample import Readings, Role
from poll_pipeline.sources.machine import Proc

_MOST_PROCESSES = 16


class Habits(NamedTuple):
    buffers_stdout: bool
    logs_to_file: bool
    writes_to_container_log: bool


def observe_habits(proc: Proc, readings: Readings) -> Habits:
    pids = [p.pid for p in readings.processes if p.role is Role.WORK and not p.ended][:_MOST_PROCESSES]
    links = proc.descriptors([str(pid) for pid in pids], (1, 2))
    streams = {int(pid): targets for pid, targets in links.items() if isinstance(targets, dict)}
    kept = [pid for pid, targets in streams.items() if _is_pipe(out := targets.get(1, "")) or is_file(out)]
    pythons = (
        [pid for pid, words in proc.command_lines(kept).items() if _buffered_python(words)] if kept else []
    )
    environments = proc.read([f"{pid}/environ" for pid in pythons]).values()
    targets = [target for targets in streams.values() for target in targets.values()]
    return Habits(
        buffers_stdout=any(
            isinstance(text, str) and not re.search("(^|[\0\n])PYTHONUNBUFFERED=[^\0\n]", text)
            for text in environments
        ),
        logs_to_file=any(map(is_file, targets)),
        writes_to_container_log=any(map(_is_pipe, targets)),
    )


def _is_pipe(target: str) -> bool:
    return target.startswith("pipe:")


def _buffered_python(arguments: list[str]) -> bool:
    unbuffered = any(re.fullmatch("-[A-Za-z]*u[A-Za-z]*", word) for word in arguments[1:4])
    return arguments[0].rpartition("/")[2].startswith("python") and not unbuffered
