"""/proc/PID/status."""

from typing import NamedTuple

from poll_pipeline.probes import ProbeError


class ProcessStatus(NamedTuple):
    # The real, effective, saved and filesystem ids: Uid's four, then Gid's.
    ids: tuple[int, ...]
    # Voluntary and not. It stands still only while the thread never wakes.
    context_switches: int


def parse_status(text: str) -> ProcessStatus:
    field = {name: value for name, _, value in (line.partition(":") for line in text.split("\n"))}
    try:
        return ProcessStatus(
            tuple(int(number) for name in ("Uid", "Gid") for number in field[name].split()),
            int(field["voluntary_ctxt_switches"]) + int(field["nonvoluntary_ctxt_switches"]),
        )
    except (KeyError, ValueError):
        raise ProbeError("status is cut short or malformed") from None
