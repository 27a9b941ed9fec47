"""Start workloads and their servers so that none outlives the test."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import wait_for

WORKLOADS = Path(__file__).parents[1] / "workloads"


def workload_command(workload, **options):
    """`workload_command("wedges.py wedged-tls", window=6)` gives the words to run."""
    file, *words = workload.split()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [sys.executable, "-B", str(WORKLOADS / file), *words, *flags]


def read_marks(file):
    """The latest wall-clock time of each (label, mark); see `write_mark` in the workloads' harness."""
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {(line["label"], line["mark"]): line["time"] for line in map(json.loads, whole_lines)}


class Sessions:
    """A context manager for commands that each lead a session, and are killed with their children."""

    def __init__(self):
        self._logs = {}
        # It acts when its input closes, so it cleans up even if the test run itself is killed.
        self._undertaker = subprocess.Popen(
            ["sh", "-c", "kill -s KILL -- $(cat)"],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, command, log):
        """Run `command` with its output in the file `log`, and return its pid."""
        with log.open("ab") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        self._logs[process] = log
        self._undertaker.stdin.write(f"-{process.pid}\n".encode())
        return process.pid

    def start_server(self, log, **options):
        """Run server.py on loopback, and return its HOST:PORT."""
        self.start(workload_command("server.py", **options), log)
        port = self.wait_for(lambda: log.read_text().strip().isdigit() and log.read_text(), "the server")
        return f"127.0.0.1:{int(port)}"

    def wait_for(self, condition, what, timeout=60):
        """Wait for `condition`, but fail at once, with its log, if a command has ended."""

        def checked():
            for process, log in self._logs.items():
                assert not _has_ended(process.pid), f"{process.args} ended:\n{log.read_text()[-2000:]}"
            return condition()

        return wait_for(checked, what, timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._undertaker.communicate()
        for process in self._logs:
            process.wait(timeout=60)


def _has_ended(pid):
    # Left unreaped, so that the pid can't be reused before its group is killed.
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
