"""Jobs whose logs mislead: held back, rotated, or marked with phases."""

import itertools
import time

from client import connect, get, read_body
from harness import FOREVER, compute, log, main, park
from server import CHUNK
from wedges import wedge

# The test cluster's kubelet rotates a log at 1 MiB.
FLOOD_LINES = 1200


def download_and_report(job, report):
    job.begin()
    with connect(job) as connection:
        get(connection, job.path("endless"))
        for chunks, _ in enumerate(read_body(connection, FOREVER * CHUNK)):
            report(chunks)


def bar_while_downloading(job):
    download_and_report(job, lambda chunks: print(f"\r{chunks}", end="", flush=True))


def buffered_while_downloading(job):
    download_and_report(job, print)


def flood():
    for line in range(FLOOD_LINES):
        log(f"shard {line} {'x' * 1000}")


def rotated_while_logging(job):
    """The log is its only sign of life."""
    job.begin()
    flood()
    for step in itertools.count():
        log(f"step {step}")
        time.sleep(job.window / 5)


def rotated_then_wedged(job):
    job.begin()
    flood()
    wedge(job)


def phases(job):
    """Computes, waits in a phase of its own until the late gate opens, and hangs in the next."""
    job.begin()
    log("[phase=prepare]")
    compute(job.window)
    log("[phase=queue]")
    while job.awaits_late_watcher():
        time.sleep(0.5)
    log("[phase=train]")
    park()


if __name__ == "__main__":
    main(
        bar_while_downloading, buffered_while_downloading, rotated_while_logging, rotated_then_wedged, phases
    )
