"""A running command that prints one JSON verdict a line."""

import json
import signal
import subprocess
import threading
import time
from typing import NamedTuple

from tests.support.waiting import wait_for


class Arrival(NamedTuple):
    at: float  # time.monotonic() when the line was read
    verdict: dict


class VerdictStream:
    """Start `command` and collect what it prints. As a context manager, it stops the command."""

    def __init__(self, command, **popen_options):
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            **popen_options,
        )
        self.arrivals = []
        self.stray_lines = []  # stdout that was not JSON
        self.stderr = ""
        self._readers = [
            threading.Thread(target=read, daemon=True) for read in (self._read_stdout, self._read_stderr)
        ]
        for reader in self._readers:
            reader.start()

    @property
    def verdicts(self):
        return [arrival.verdict for arrival in self.arrivals]

    @property
    def exit_code(self):
        """None while the command runs."""
        return self.process.poll()

    def wait_for(self, predicate, what="a matching verdict", timeout=60):
        """Return the first verdict, past or future, that satisfies `predicate`."""

        def first_match():
            ended = not any(reader.is_alive() for reader in self._readers)
            match = next(filter(predicate, self.verdicts), None)
            if match is None and ended:
                raise AssertionError(f"the command ended before {what}\n{self.describe()}")
            return match

        try:
            return wait_for(first_match, what, timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.describe()}") from None

    def wait_for_exit(self, timeout=60):
        """Return the exit code once the command has ended and all its output is read."""
        self.process.wait(timeout)
        for reader in self._readers:
            reader.join(timeout)
        return self.process.returncode

    def stop(self, with_signal=signal.SIGTERM):
        """Signal the command, kill it if it lingers, and return its exit code."""
        self.process.send_signal(with_signal)
        try:
            return self.wait_for_exit(timeout=10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.wait_for_exit()

    def describe(self):
        return (
            f"exit code: {self.exit_code}\nlast verdict: {self.verdicts[-1:]}\n"
            f"other output: {self.stray_lines[-5:]}\nstderr: {self.stderr}"
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _read_stdout(self):
        with self.process.stdout as lines:
            for line in lines:
                try:
                    self.arrivals.append(Arrival(time.monotonic(), json.loads(line)))
                except json.JSONDecodeError:
                    self.stray_lines.append(line)

    def _read_stderr(self):
        with self.process.stderr as lines:
            for line in lines:
                self.stderr += line
