"""`run --recover` on real downloads. All the scenarios start together."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import Sessions, workload_command
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

WINDOW = 3
WHOLE_FILE = 6 * 32 * 1024
LADDER = "name: routes\nrungs:\n  - env: {ROUTE: secret-route}\n"
SCENARIOS = {
    "cured": "needs-xet-off --recover --stop-on-stall",
    "hopeless": "always-wedges --recover --evidence-dir=evidence",
    "own ladder": "needs-another-route --recover --ladder=ladder.yaml --evidence-dir=ladder.yaml/no",
    "off": "always-wedges",
    "piped": "always-wedges --recover",
    "dry": "always-wedges --recover --dry-run",
    "doubtful": "wedges-doubtfully --recover",
    "doubtful, allowed": "wedges-doubtfully --recover --ladder=ladder.yaml --low-confidence-after=2s",
    "unread": "prints-while-downloading --recover --low-confidence-after=0",
    "stopped": "always-wedges --stop-on-stall",
    "doubtful, not stopped": "wedges-doubtfully --stop-on-stall",
    "computes": "computes-in-silence --recover --stop-on-stall",
    "logs": "only-logs --recover",
    "daemon works": "waits-for-a-daemon --recover",
    "launcher": "leaves-a-daemon-working --recover",
}


@dataclass
class Run:
    process: subprocess.Popen
    home: Path

    def lines(self, name):
        file = self.home / name
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    @property
    def reasons(self):
        return [decision["reason"] for decision in self.lines("decisions")]

    def finish(self):
        self.output, errors = self.process.communicate(timeout=120)
        assert errors == b""
        return self.process.returncode

    def await_decision(self, reason):
        wait_for(
            lambda: reason in self.reasons or self.process.poll() is not None, f"the decision {reason}", 120
        )
        assert self.process.poll() is None, self.process.stderr.read()


@pytest.fixture(scope="module")
def runs(start, tmp_path_factory):
    with Sessions() as sessions:
        server = sessions.start_server(tmp_path_factory.mktemp("server") / "log")
        runs = {}
        for name, scenario in SCENARIOS.items():
            workload, *flags = scenario.split()
            home = tmp_path_factory.mktemp("run")
            (home / "ladder.yaml").write_text(LADDER)
            flags += [
                f"--stall-after={WINDOW}",
                "--grace=0.5",
                "--decisions=decisions",
                "--termination-log=end",
            ]
            command = workload_command(f"supervised.py {workload}", window=WINDOW, server=server, dir=home)
            feed = ("sh", "-c", 'echo shard-1 | "$@"', "sh") if name == "piped" else ()
            process = start(*flags, "--", *command, cwd=home, env={"TOKEN": "secret-token"}, before=feed)
            runs[name] = Run(process, home)
        yield runs


def test_a_download_that_needs_xet_off_finishes_whole_with_no_process_left(runs):
    run = runs["cured"]
    assert run.finish() == 0
    assert (run.home / "model.bin").read_bytes() == bytes(WHOLE_FILE)
    assert run.reasons[-4:] == ["evidence-saved", "stopping", "replaying", "recovered"]
    first, second = run.lines("starts")
    assert (first["env"], second["env"]) == ({}, {"HF_HUB_DISABLE_XET": "1"})
    # The first start made a daemon that ignores SIGTERM.
    assert len(first["pids"]) == 2
    assert second["overlaps"] == []
    assert not any(os.path.exists(f"/proc/{pid}") for pid in first["pids"] + second["pids"])
    assert not (run.home / "end").exists()


def test_a_job_that_was_fed_through_a_pipe_is_not_restarted_without_its_input(runs):
    run = runs["piped"]
    run.await_decision("piped-input")
    assert len(run.lines("starts")) == 1
    assert "stopping" not in run.reasons


def test_a_download_that_always_wedges_ends_with_3_after_the_last_rung(runs):
    run = runs["hopeless"]
    assert run.finish() == 3
    assert [start["env"] for start in run.lines("starts")] == [
        {},
        {"HF_HUB_DISABLE_XET": "1"},
        {"HF_HUB_DISABLE_XET": "1", "HF_HUB_ENABLE_HF_TRANSFER": "0"},
    ]
    assert run.reasons[-1] == "ladder-exhausted"
    assert run.output == b"a line of the log\n" * 3
    message = json.loads((run.home / "end").read_text())
    assert (message["status"], message["restarts"]) == ("transfer-wedged", 2)

    recordings = sorted(run.home.glob("evidence/*/recording.jsonl"))
    assert len(recordings) == 3
    replay = [sys.executable, "-m", "poll_pipeline", "replay", "--json", recordings[0]]
    verdicts = subprocess.run(replay, capture_output=True).stdout.splitlines()
    assert json.loads(verdicts[-1])["status"] == "transfer-wedged"
    kept = "".join(file.read_text() for file in (*run.home.glob("evidence/*/*"), run.home / "decisions"))
    assert not [text for text in ("secret", "always-wedges", "a line of the log") if text in kept]


def test_a_wedge_that_is_only_stopped_ends_with_3(runs):
    run = runs["stopped"]
    assert run.finish() == 3
    assert run.reasons[-4:] == ["wedged", "evidence-saved", "stopping", "stopped"]
    assert len(run.lines("starts")) == 1


def test_a_users_ladder_is_climbed_even_if_the_evidence_cannot_be_saved(runs):
    run = runs["own ladder"]
    assert run.finish() == 0
    assert [start["env"] for start in run.lines("starts")] == [{}, {"ROUTE": "secret-route"}]
    assert "evidence-not-saved" in run.reasons
    assert "secret" not in (run.home / "decisions").read_text()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("off", "recovery-off"),
        ("dry", "would-stop"),
        ("doubtful", "low-confidence"),
        ("doubtful, not stopped", "low-confidence"),
    ],
)
def test_a_wedge_is_only_reported_unless_acting_is_allowed(runs, name, reason):
    run = runs[name]
    run.await_decision(reason)
    (start,) = run.lines("starts")
    assert os.path.exists(f"/proc/{start['pids'][0]}")
    run.process.terminate()
    assert run.finish() == -15
    assert "stopping" not in run.reasons


def test_low_confidence_is_acted_on_only_after_the_time_given(runs):
    run = runs["doubtful, allowed"]
    assert run.finish() == 0
    assert run.reasons == ["low-confidence-wait", "wedged", "stopping", "replaying", "recovered"]


def test_a_reader_that_stops_is_not_taken_for_a_wedge(runs):
    run = runs["unread"]
    run.await_decision("not-a-wedge")
    assert run.lines("decisions")[0]["verdict"]["reason"] == "pipe-full"
    assert run.finish() == 0
    assert run.output.decode().splitlines() == [f"checked block {step}" for step in range(50_000)]


@pytest.mark.parametrize("name", ["computes", "logs", "daemon works"])
def test_a_healthy_job_with_the_sockets_of_a_wedge_is_never_touched(runs, name):
    run = runs[name]
    assert run.finish() == 0
    assert len(run.lines("starts")) == 1
    assert set(run.reasons) <= {"awaiting-survivors", "left-running"}


def test_a_daemon_that_works_on_after_its_launcher_is_waited_for(runs):
    run = runs["launcher"]
    assert run.finish() == 0
    assert run.output == b"the daemon finished\n"
