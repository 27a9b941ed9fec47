import subprocess
import sys

import pytest

from tests.support.processes import Sessions


@pytest.fixture
def sessions():
    with Sessions() as sessions:
        yield sessions


@pytest.fixture
def start(sessions, tmp_path):
    """Start Python code in a session of its own, with its output in job.log, and return its PID."""

    def start_python(code, *arguments, log="job.log"):
        program = f"import os, sys, threading, time\n{code}"
        return sessions.start([sys.executable, "-uSc", program, *map(str, arguments)], tmp_path / log)

    return start_python


@pytest.fixture
def hung(start):
    return start("print('starting'); threading.Event().wait()")


@pytest.fixture
def reapable(tmp_path):
    """A job that has logged a line, and that the test may kill and reap."""
    code = "import sys; print('step 1', flush=True); sys.stdin.read()"
    with (
        (tmp_path / "reapable.log").open("w") as log,
        subprocess.Popen([sys.executable, "-Sc", code], stdin=subprocess.PIPE, stdout=log) as process,
    ):
        yield process
