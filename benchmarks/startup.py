"""How long `--help` takes."""

import subprocess

from benchmarks import page
from benchmarks.meters import POLL_PIPELINE, median_time


def measure():
    took = median_time(lambda: subprocess.run([POLL_PIPELINE, "--help"], capture_output=True, check=True), 9)
    return page.against_targets(("`--help`", page.milliseconds(took), "300 ms", took <= 0.3))


if __name__ == "__main__":
    print(measure())
