"""The tutorial's first part, run from the page itself. Its install is the environment that runs this test."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.real.rig import POLL_PIPELINE
from tests.support.tutorial import Step, steps

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
needs_stacks = pytest.mark.skipif(
    os.geteuid() != 0 and YAMA.exists() and YAMA.read_text() != "0\n", reason="Yama needs root for stacks"
)


@pytest.fixture
def run(tmp_path):
    env = os.environ | {"PATH": f"{POLL_PIPELINE.parent}:{os.environ['PATH']}"}

    def run(step):
        """Return the lines on standard error."""
        command = ["bash", "-ec", step.commands]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
        assert (done.returncode, step.missing_from(done.stdout)) == (0, []), done.stdout + done.stderr
        return done.stderr.splitlines()

    return run


@pytest.mark.slow
@needs_stacks
def test_the_commands_print_what_the_page_shows(run):
    start, watch, explain, stop = steps("On your machine")
    assert "stalled" in watch.shown
    assert "save_checkpoint" in explain.shown
    assert run(start) == []
    try:
        assert run(watch) + run(explain) == []
    finally:
        run(stop)


@pytest.mark.slow
@pytest.mark.extended
@needs_stacks
def test_the_message_arrives(run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    write_script, _ = steps("On your machine")[0].commands.split("python3 -u")
    inbox, hang = (Step(step.commands.replace("8099", port), step.shown) for step in steps("Get a message"))
    assert "has stalled" in hang.shown
    assert run(Step(write_script + inbox.commands, "")) == []
    assert all(line.startswith("poll-pipeline: ") for line in run(hang))


def test_only_numbers_and_generated_names_may_differ_from_the_page():
    step = Step("", "train-x7k2p stalled for 6 s ...\n  > save  train.py:16\n")
    assert step.missing_from("train-b9 stalled for 7.5 s and more\n> save train.py:16") == []
    assert step.missing_from("train-b9 running for 6 s\n> save train.py:17") == step.shown.splitlines()
