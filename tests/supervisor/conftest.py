import contextlib
import os
import signal
import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def start():
    """Start `poll-pipeline run` in a session of its own, which is killed afterwards if it has not ended."""
    started = []

    def start(*words, env=None, before=(), program=("-m", "poll_pipeline"), **streams):
        clean = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "POLL_PIPELINE_"))
        }
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        } | streams
        command = [*before, sys.executable, *program, "run", *map(str, words)]
        started.append(subprocess.Popen(command, env=clean | (env or {}), start_new_session=True, **streams))
        return started[-1]

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
