"""`demo --web`, on its real processes."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from poll_pipeline.demo.show import run_demo
from poll_pipeline.util.errors import UsageError
from tests.support.receiver import get
from tests.support.waiting import wait_for
from tests.web.made_up import Document


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def demo(*flags):
    """Yields its port. It is killed, and must leave no job behind."""
    command = [sys.executable, "-m", "poll_pipeline", "demo", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(
                int(found[1]) for line in process.stderr if (found := re.search(r":(\d+)/ until", line))
            )
            jobs = psutil.Process(process.pid).children()
        finally:
            process.kill()
    wait_for(lambda: not any(map(is_alive, jobs)), "its jobs to end")


def page_with(port, path, *facts, source=None):
    def shown():
        time.sleep(0.5)
        page = Document(get(port, path, source=source)[1])
        return all(fact in page.text for fact in facts) and page

    return wait_for(shown, f"{facts} at {path}", 120)


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.mark.slow
def test_the_demo_shows_its_wedge_and_its_death_to_this_machine_alone():
    with demo("--web") as port:
        facts = (
            "transfer-wedged",
            "CLOSE_WAIT",
            "floor 8.0 kB/s",
            "poll-pipeline explain --pid",
            "Its incidents",
        )
        page_with(port, "/jobs/demo/wedged-transfer", *facts)
        page_with(port, "/incidents?job=crash", "failed Pod/crash")
        assert get(port, "/", source="127.0.0.2")[0] == 401


@pytest.mark.slow
@pytest.mark.extended
def test_the_demo_shows_a_gang_and_a_slowdown_at_the_address_that_it_is_given():
    with demo("--listen", "127.0.0.1:0") as port:
        gang = page_with(
            port, "/jobs/demo/gang", "Reason deadlock Culprit gang-2", "1 culprit 3 held up", "open gang"
        )
        page_with(port, gang.links("/incidents/")[0], "gang-2: No progress", "save_checkpoint", "all_reduce")
        page_with(port, "/jobs/demo/slowdown", "times their usual time", source="127.0.0.2")


@pytest.mark.parametrize("listen", ["", "9754", "localhost:99999"])
def test_an_address_that_is_none_is_refused(listen):
    with pytest.raises(UsageError, match="--listen takes HOST:PORT"):
        run_demo(as_json=False, web=True, listen=listen)
