"""Jobs for `run --recover`. Each start is appended to the file `starts`, with the PIDs that it made."""

import json
import os
import signal
import time

from client import connect, get, read_body
from harness import FOREVER, compute, in_child, log, main, park

VARIABLES = ("HF_HUB_DISABLE_XET", "HF_HUB_ENABLE_HF_TRANSFER", "ROUTE")


def note_start(job, *helpers):
    earlier = (job.dir / "starts").read_text().splitlines() if (job.dir / "starts").exists() else []
    start = {
        "pids": [os.getpid(), *helpers],
        "env": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "overlaps": [
            pid for line in earlier for pid in json.loads(line)["pids"] if os.path.exists(f"/proc/{pid}")
        ],
    }
    with open(job.dir / "starts", "a") as starts:
        print(json.dumps(start), file=starts)


def daemonise(function, *arguments):
    """Fork twice and leave the session, and return the daemon's PID."""
    reader, writer = os.pipe()

    def detach():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(writer, str(in_child(function, *arguments)).encode())

    os.waitpid(in_child(detach), 0)
    return int(os.read(reader, 32))


def fetch(job, *, wedges, suffix=".incomplete", chatter=0):
    partial = job.dir / f"model.bin{suffix}"
    with connect(job) as connection, open(partial, "wb", buffering=0) as file:
        length = get(connection, job.path("silent" if wedges else "complete", windows=0.2))
        for data in read_body(connection, FOREVER if wedges and not chatter else length):
            file.write(data)
        for step in range(chatter):
            log(f"checked block {step}")
    partial.rename(job.dir / "model.bin")


def needs_xet_off(job):
    wedges = os.environ.get("HF_HUB_DISABLE_XET") != "1"
    note_start(job, *([daemonise(park)] if wedges else []))
    fetch(job, wedges=wedges)


def always_wedges(job):
    note_start(job)
    log("a line of the log")
    fetch(job, wedges=True)


def needs_another_route(job):
    note_start(job)
    fetch(job, wedges=not os.environ.get("ROUTE"), suffix=".part")


def wedges_doubtfully(job):
    """With no partial download in sight, a silent peer gives only low confidence."""
    note_start(job)
    fetch(job, wedges=not os.environ.get("ROUTE"), suffix=".tmp")


def prints_while_downloading(job):
    """Blocked on a full pipe, it holds just what a wedged download does."""
    note_start(job)
    fetch(job, wedges=True, chatter=50_000)


def looking_wedged(job, work):
    note_start(job)
    with connect(job), open(job.dir / "model.bin.incomplete", "wb"):
        work(job.window * 3)


def computes_in_silence(job):
    looking_wedged(job, compute)


def only_logs(job):
    def log_for(seconds):
        for step in range(30):
            log(f"step {step}")
            time.sleep(seconds / 30)

    looking_wedged(job, log_for)


def waits_for_a_daemon(job):
    def wait(seconds):
        reader, writer = os.pipe()
        daemonise(compute, seconds)
        os.close(writer)
        os.read(reader, 1)

    looking_wedged(job, wait)


def leaves_a_daemon_working(job):
    def work():
        compute(job.window * 2)
        log("the daemon finished")

    note_start(job, daemonise(work))


if __name__ == "__main__":
    main(
        needs_xet_off,
        always_wedges,
        needs_another_route,
        wedges_doubtfully,
        prints_while_downloading,
        computes_in_silence,
        only_logs,
        waits_for_a_daemon,
        leaves_a_daemon_working,
    )
