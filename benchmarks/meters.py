"""What the measures time and weigh with."""

import re
import statistics
import sysconfig
import time
from pathlib import Path

POLL_PIPELINE = Path(sysconfig.get_path("scripts")) / "poll-pipeline"


def timed(call, clock=time.perf_counter):
    started = clock()
    call()
    return clock() - started


def median_time(call, times, pause=0.0):
    durations = []
    for _ in range(times):
        time.sleep(pause)
        durations.append(timed(call))
    return statistics.median(durations)


def memory(pid="self", field="VmHWM"):
    """Resident bytes: VmHWM is the peak, and VmRSS the present."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
