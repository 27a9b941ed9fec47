"""What a person, a script and a webhook hear from `run`, and what `--stop-on-stall` does."""

import hmac
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.receiver import Receiver, dripping
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

JOB = (sys.executable, Path(__file__).parents[1] / "workloads" / "progress_bar.py")
WINDOW = "--stall-after=4s"
YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
needs_stacks = pytest.mark.skipif(
    os.geteuid() != 0 and YAMA.exists() and YAMA.read_text() != "0\n", reason="Yama needs root for stacks"
)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def heard(receiver):
    return [json.loads(post.body) for post in receiver.posts if post.answered == 200]


def our_lines(output):
    """Each must start a line, and a carriage return is no new line in a file."""
    lines = [line for line in output.decode().split("\n") if "poll-pipeline:" in line]
    assert all(line.startswith("poll-pipeline: ") and line.isprintable() for line in lines), lines
    return [line.removeprefix("poll-pipeline: ") for line in lines]


@needs_stacks
def test_a_deadlock_is_told_in_words_saved_and_stopped_with_its_whole_tree(start, receiver, tmp_path):
    flags = (WINDOW, "--stop-on-stall", "--recover", "--grace=0.3", "--termination-log=end")
    env = {"POLL_PIPELINE_WEBHOOK_URL": receiver.url, "POLL_PIPELINE_WEBHOOK_FORMAT": "slack"}
    env |= {"USER": "ada", "SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "<!channel>"}
    with open(tmp_path / "log", "wb") as log:
        process = start(
            *flags, *JOB, "deadlock_beside_a_daemon", cwd=tmp_path, env=env, stdout=log, stderr=log
        )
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

    (text,) = (message["text"] for message in heard(receiver))
    assert "(user ada, slurm-job 77, slurm-job-name &lt;!channel&gt;) has stalled" in text
    assert f"Node: {os.uname().nodename}." in text
    assert text.endswith("It is being stopped, with exit code 4.")


def test_a_death_between_two_ticks_gets_its_first_cause_and_a_message_that_is_retried(
    start, receiver, tmp_path
):
    receiver.status = 503
    config = tmp_path / "settings.yaml"
    config.write_text(f"{{webhook_url: '{receiver.url}', webhook_secret: key, retain: 1h}}")
    process = start("--config", config, *JOB, "crash", stderr=subprocess.STDOUT)
    wait_for(lambda: receiver.posts, "a first attempt")
    receiver.status = 200
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 1

    lines = our_lines(output)
    assert lines[0] == "warning: run has no use for retain"
    assert "warning: delivery failed: the webhook answered with status 503" in lines
    cause = "It raised ValueError in crash (progress_bar.py:44) at step 5."
    assert output.index(b"ValueError: the token") < output.index(f"has died (exit-code). {cause}".encode())
    (verdict,), post = heard(receiver), receiver.posts[-1]
    assert (verdict["status"], verdict["failure"]["summary"]) == ("dead", cause)
    assert b"s3cret" not in post.body
    signed = f"{post.headers['X-Poll-Pipeline-Timestamp']}.".encode() + post.body
    assert (
        post.headers["X-Poll-Pipeline-Signature"]
        == f"sha256={hmac.new(b'key', signed, 'sha256').hexdigest()}"
    )


@pytest.mark.extended
def test_a_job_that_dies_before_the_first_tick_gets_its_first_cause(start):
    errors = start(sys.executable, "-Sc", "import missing").communicate(timeout=120)[1]
    assert "It raised ModuleNotFoundError" in our_lines(errors)[0]


@pytest.mark.extended
def test_a_job_that_fails_on_ctrl_c_has_not_died(start, receiver):
    code = "import time\ntry: print(flush=True); time.sleep(600)\nexcept BaseException: raise RuntimeError"
    process = start(sys.executable, "-Sc", code, env={"POLL_PIPELINE_WEBHOOK_URL": receiver.url})
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=120)[1]
    assert (process.returncode, our_lines(errors), receiver.posts) == (1, [], [])


@pytest.mark.extended
def test_a_receiver_that_never_answers_holds_up_the_exit_only_for_a_while(start):
    with dripping(b"HTTP/1.1 200 OK\r\n") as url:
        process = start("sh", "-c", "exit 7", env={"POLL_PIPELINE_WEBHOOK_URL": url})
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 7
    assert "warning: stopping with messages undelivered" in our_lines(errors)


@pytest.mark.extended
def test_a_job_that_no_route_matches_gets_a_warning(start, receiver):
    routes = json.dumps([{"name": "ml", "url": receiver.url, "namespaces": ["ml"]}])
    errors = start("true", env={"POLL_PIPELINE_WEBHOOK_ROUTES": routes}).communicate(timeout=60)[1]
    (line,) = our_lines(errors)
    assert line.startswith("warning: no route matches pid")
    assert receiver.posts == []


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
def test_a_wait_of_low_confidence_is_never_stopped_and_its_end_is_told(start, receiver, tmp_path):
    env = {"POLL_PIPELINE_WEBHOOK_URL": receiver.url}
    with open(tmp_path / "log", "wb") as log:
        then = f"{shlex.join(map(str, JOB))} pause; for n in a b c d; do echo $n; sleep 0.5; done"
        process = start(
            WINDOW, "--stop-on-stall", "sh", "-c", then, cwd=tmp_path, env=env, stdout=log, stderr=log
        )
    wait_for(lambda: b"it may only be waiting" in (tmp_path / "log").read_bytes(), "the verdict")
    (tmp_path / "go").touch()
    assert process.wait(120) == 0
    lines = our_lines((tmp_path / "log").read_bytes())
    assert any("low confidence" in line for line in lines)
    assert lines[-1].startswith("The job is no longer stalled.")
    assert [verdict["status"] for verdict in heard(receiver)] == ["stalled", "running", "done"]
    assert not (tmp_path / "poll-pipeline-evidence").exists()


def test_json_on_standard_error_follows_the_jobs_last_line_and_overwrites_none(start, tmp_path):
    with open(tmp_path / "log", "wb") as log:
        process = start("--decisions=/dev/stderr", "sh", "-c", "printf half >&2; kill -KILL $$", stderr=log)
    assert process.wait(120) == -9
    own, line = (tmp_path / "log").read_text().splitlines()
    decision = json.loads(line)
    assert (own, decision["reason"], decision["verdict"]["reason"]) == ("half", "died", "signal")


@needs_stacks
def test_our_probes_are_no_part_of_the_job_under_the_hard_memory_limit_that_slurm_sets(start, tmp_path):
    flags = (WINDOW, "--stop-on-stall", "--grace=0.3", "--interval=0.1", "--output-glob=absent")
    limited = ("sh", "-c", 'ulimit -m 1024000; exec "$@"', "sh")
    process = start(*flags, *JOB, "deadlock_beside_a_daemon", before=limited, cwd=tmp_path)
    process.communicate(timeout=60)
    assert process.returncode == 4
    (recording,) = tmp_path.glob("poll-pipeline-evidence/*/recording.jsonl")
    samples = [json.loads(line).get("sample", {}) for line in recording.read_text().splitlines()]
    last = samples[-1]["readings"]["processes"]
    assert {str(process[0]) for process in last} == set((tmp_path / "pids").read_text().split())
