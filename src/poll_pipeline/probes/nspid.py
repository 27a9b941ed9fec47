"""The NSpid line of /proc/PID/status."""

import re

from poll_pipeline.probes import ProbeError

_LINE = re.compile(r"^NSpid:((?:\t[0-9]{1,10})+)$", re.MULTILINE)


def parse_nspid(text: str) -> tuple[int, ...]:
    """A process's PID in each namespace, from that of this /proc down to its own."""
    if line := _LINE.search(text):
        return tuple(map(int, line[1].split()))
    raise ProbeError("status has no NSpid, so a PID in the container cannot be matched to its process")
