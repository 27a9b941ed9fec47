"""What a person, a script and a webhook hear from `run`, and what `--stop-on-stall` does."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

JOB = (sys.executable, Path(__file__).parents[1] / "workloads" / "progress_bar.py")
WINDOW = "--stall-after=4s"
YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
needs_stacks = pytest.mark.skipif(
    os.geteuid() != 0 and YAMA.exists() and YAMA.read_text() != "0\n", reason="Yama needs root for stacks"
)


def our_lines(output):
    """Each must start a line, and a carriage return is no new line in a file."""
    lines = [line for line in output.decode().split("\n") if "poll-pipeline:" in line]
    assert all(line.startswith("poll-pipeline: ") and line.isprintable() for line in lines), lines
    return [line.removeprefix("poll-pipeline: ") for line in lines]


@needs_stacks
def test_a_deadlock_is_told_in_words_saved_and_stopped_with_its_whole_tree(start, tmp_path):
    flags = (WINDOW, "--stop-on-stall", "--recover", "--grace=0.3", "--termination-log=end")
    with open(tmp_path / "log", "wb") as log:
        process = start(*flags, *JOB, "deadlock_beside_a_daemon", cwd=tmp_path, stdout=log, stderr=log)
    assert process.wait(120) == 4
    assert not [pid for pid in (tmp_path / "pids").read_text().split() if os.path.exists(f"/proc/{pid}")]

    output = (tmp_path / "log").read_bytes()
    assert b"5/10" in output
    lines = our_lines(output)
    (headline,) = (line for line in lines if "The job has stalled" in line)
    assert "(deadlock, high confidence)" in headline
    assert [" ".join(x.split()) for x in lines if " > " in x][:1] == ["> save_checkpoint progress_bar.py:15"]
    assert lines[-1] == "No process of the job is left. The exit code is 4."

    (evidence,) = tmp_path.glob("poll-pipeline-evidence/*")
    assert f"The evidence is in {evidence}." in lines
    assert headline in (evidence / "verdict.txt").read_text()
    assert (evidence / "recording.jsonl").stat().st_size
    for file in (evidence / "verdict.json", tmp_path / "end"):
        assert json.loads(file.read_text())["reason"] == "deadlock"


@needs_stacks
@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_on_a_terminal_the_lines_stand_clear_of_nested_bars_and_the_jobs_names_stay_text(tmp_path):
    def tmux(*words):
        return subprocess.check_output(
            ["tmux", "-u", "-S", tmp_path / "tmux", *words], cwd=tmp_path, text=True
        )

    def screen():
        return tmux("capture-pane", "-p", "-J")

    flags = (WINDOW, "--decisions=decisions")
    command = [sys.executable, "-m", "poll_pipeline", "run", *flags, *JOB, "deadlock_under_an_odd_name"]
    tmux("new-session", "-d", "-x", "400", "-y", "40", shlex.join(map(str, command)))
    try:
        wait_for(lambda: "It is left running." in screen(), "the verdict")
        bar, *lines = screen().strip().splitlines()
    finally:
        tmux("kill-server")
    assert "5/10" in bar
    assert all(line.startswith("poll-pipeline: ") and "xxx" not in line for line in lines), lines
    assert any(" > save" in line and "fake" in line for line in lines)
    last = json.loads((tmp_path / "decisions").read_text().splitlines()[-1])
    assert (last["reason"], last["verdict"]["reason"]) == ("recovery-off", "deadlock")


@pytest.mark.extended
def test_a_wait_of_low_confidence_is_never_stopped_and_its_end_is_told(start, tmp_path):
    with open(tmp_path / "log", "wb") as log:
        then = f"{shlex.join(map(str, JOB))} pause; for n in a b c d; do echo $n; sleep 0.5; done"
        process = start(WINDOW, "--stop-on-stall", "sh", "-c", then, cwd=tmp_path, stdout=log, stderr=log)
    wait_for(lambda: b"it may only be waiting" in (tmp_path / "log").read_bytes(), "the verdict")
    (tmp_path / "go").touch()
    assert process.wait(120) == 0
    lines = our_lines((tmp_path / "log").read_bytes())
    assert any("low confidence" in line for line in lines)
    assert lines[-1].startswith("The job is no longer stalled.")
    assert not (tmp_path / "poll-pipeline-evidence").exists()


def test_json_on_standard_error_follows_the_jobs_last_line_and_overwrites_none(start, tmp_path):
    with open(tmp_path / "log", "wb") as log:
        process = start("--decisions=/dev/stderr", "sh", "-c", "printf half >&2; kill -KILL $$", stderr=log)
    assert process.wait(120) == -9
    own, line = (tmp_path / "log").read_text().splitlines()
    decision = json.loads(line)
    assert (own, decision["reason"], decision["verdict"]["reason"]) == ("half", "died", "signal")
