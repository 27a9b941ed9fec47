"""The recipe of docs/run.md, word for word, on a real Slurm."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.cluster.harness.host import UnavailableError
from tests.real.rig import POLL_PIPELINE
from tests.supervisor.slurm import one_node_slurm
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.timeout(600)]

PAGE = Path(__file__).parents[2] / "docs" / "run.md"
TRAIN = """
import os, sys, threading, time

restarts, task = int(os.environ.get("SLURM_RESTART_COUNT", 0)), int(os.environ["SLURM_PROCID"])
lock = threading.Lock()

def hang():
    with lock, lock:
        pass

def work(steps):
    for step in range(steps):
        print("step", step)
        time.sleep(0.2)

print("start", restarts)
work(5)
{then}
print("finished")
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    variables = {"PATH": f"{POLL_PIPELINE.parent}:{os.environ['PATH']}", "POLL_PIPELINE_STALL_AFTER": "6s"}
    try:
        with one_node_slurm(tmp_path_factory.mktemp("slurm"), **variables) as run:
            yield run
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def submit(slurm, tmp_path):
    """Run a job to its end, and return what Slurm says of it and its output."""

    def submit(then, *flags, script=None):
        (recipe,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", PAGE.read_text(), re.S)
        (tmp_path / "job.sh").write_text(script or recipe)
        (tmp_path / "train.py").write_text(TRAIN.format(then=then))
        job = slurm("sbatch", "--parsable", *flags, "job.sh", cwd=tmp_path).strip()
        wait_for(lambda: not slurm("sh", "-c", "sleep 1; squeue --noheader"), "the job to end", 150)
        assert slurm("sinfo", "--noheader", "--format=%T") == "idle\n"
        facts = dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", job)))
        outcome = " ".join(facts[name] for name in ("JobState", "Restarts", "ExitCode"))
        return outcome, (tmp_path / f"slurm-{job}.out").read_text()

    return submit


def test_a_job_that_always_hangs_is_requeued_twice_and_then_fails_with_4(submit, tmp_path):
    outcome, output = submit("hang()")
    assert outcome == "FAILED 2 4:0", output
    assert re.findall(r"^start (\d)", output, re.M) == ["0", "1", "2"]
    assert len(re.findall(r"^poll-pipeline: +> hang +train.py:8$", output, re.M)) == 3
    saved = [json.loads(file.read_text()) for file in tmp_path.glob("poll-pipeline-evidence/*/verdict.json")]
    assert [verdict["reason"] for verdict in saved] == ["deadlock"] * 3


def test_one_hung_task_requeues_the_whole_job_which_then_finishes(submit):
    flags = "--ntasks=2", r"--export=ALL,POLL_PIPELINE_PROGRESS_PATTERN=step (\d+)"
    outcome, output = submit("if not restarts: hang() if task else work(10**6)", *flags)
    assert outcome == "COMPLETED 1 0:0", output
    assert output.count("finished\n") == 2


def test_a_job_that_exits_with_4_by_itself_is_not_requeued(submit):
    outcome, output = submit("sys.exit(4)")
    assert outcome == "FAILED 0 4:0", output


def test_a_job_that_computes_out_of_sight_behind_srun_is_not_stopped(submit):
    script = "#!/bin/bash\npoll-pipeline run --stop-on-stall -- srun python3 -u train.py\n"
    compute = "end = time.time() + 25\nwhile time.time() < end: sum(range(10**6)); time.sleep(0.05)"
    outcome, output = submit(compute, script=script)
    assert outcome == "COMPLETED 0 0:0", output
    print(output)
