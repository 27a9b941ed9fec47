"""How long `--help` and `simulate` take."""

import subprocess

from benchmarks import page
from benchmarks.meters import POLL_PIPELINE, median_time


def seconds(*arguments, times):
    command = [POLL_PIPELINE, *arguments]
    return median_time(lambda: subprocess.run(command, capture_output=True, check=True), times)


def measure():
    helping, simulating = seconds("--help", times=9), seconds("simulate", times=3)
    return page.against_targets(
        ("`--help`", page.milliseconds(helping), "300 ms", helping <= 0.3),
        ("`simulate`, all four scenarios", f"{simulating:.1f} s", "60 s", simulating <= 60),
    )


if __name__ == "__main__":
    print(measure())
