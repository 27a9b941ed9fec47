"""When a pod of `helm test` passes. tests/cluster/test_install.py runs the real thing."""

import sys

import pytest

from poll_pipeline.doctor.sample_job import fault_in
from tests.real.rig import POLL_PIPELINE
from tests.support.processes import Sessions
from tests.support.stream import VerdictStream


def observed(*statuses, reason="some-reason"):
    """One verdict each 10 s."""
    blind = [{"signal": "sockets", "why": "permission denied"}]
    rest = {"reason": reason, "summary": "A summary.", "evidence": {"blind": blind}}
    return [(10.0 * index, status and {"status": status, **rest}) for index, status in enumerate(statuses)]


@pytest.mark.parametrize(
    ("wedged", "statuses", "passes"),
    [
        (True, (None, "running", "stalled", "transfer-wedged"), True),
        (True, ("running", "stalled", "stalled"), False),
        (False, (None, "unknown", "running", "running", "running"), True),
        (False, ("running", "running", "unknown", "running", "running"), False),
        (False, ("running", "transfer-wedged", "running", "running", "running"), False),
    ],
)
def test_only_the_right_verdict_passes(wedged, statuses, passes):
    assert (fault_in(observed(*statuses), wedged=wedged, hold=20) is None) is passes


def test_a_healthy_job_whose_work_the_agent_does_not_see_fails():
    assert "(idle)" in fault_in(observed(*["running"] * 5, reason="idle"), wedged=False, hold=20)


def test_a_failure_says_what_was_seen():
    assert "no agent gave a verdict" in fault_in(observed(None, None), wedged=False, hold=0)
    assert fault_in(observed("stalled"), wedged=True, hold=0) == (
        "it is stalled (some-reason): A summary. Blind to sockets: permission denied."
    )


@pytest.mark.slow
def test_the_wedged_job_is_a_wedge_to_a_watcher_that_reads_its_stacks(tmp_path):
    program = "from poll_pipeline.doctor.sample_job import main; main()"
    options = ["wedged", "--window=3", "--interval=1", f"--verdict={(tmp_path / 'none').as_uri()}"]
    with Sessions() as sessions:
        pid = sessions.start([sys.executable, "-c", program, *options], tmp_path / "log")
        command = [POLL_PIPELINE, "watch", f"--pid={pid}", "--json", "--interval=0.3s", "--stall-after=3s"]
        with VerdictStream(command) as watcher:
            watcher.wait_for(lambda v: v["status"] == "transfer-wedged" and v["evidence"]["stacks"])
