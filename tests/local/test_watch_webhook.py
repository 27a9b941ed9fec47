"""`watch` posts to the webhook, and delivers before it exits."""

import json
import os
import subprocess

import pytest

from tests.real.rig import POLL_PIPELINE
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_the_death_that_ends_the_watch_is_delivered_after_a_refusal():
    with (
        Receiver() as receiver,
        subprocess.Popen(["sh", "-c", "read _; exit 9"], stdin=subprocess.PIPE) as job,
    ):
        receiver.status = 503
        command = [POLL_PIPELINE, "watch", f"--pid={job.pid}", "--interval=0.2"]
        env = os.environ | {"POLL_PIPELINE_WEBHOOK_URL": receiver.url}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
            assert b" running " in watch.stdout.readline()
            job.stdin.close()
            wait_for(lambda: receiver.posts, "a first attempt")
            receiver.status = 200
            errors = watch.communicate(timeout=60)[1]
    assert watch.returncode == 5
    assert b"the webhook answered with status 503" in errors
    (verdict,) = (json.loads(post.body) for post in receiver.posts if post.answered == 200)
    assert (verdict["status"], verdict["last_exit"]["code"]) == ("dead", 9)
    assert verdict["workload"]["node"] == os.uname().nodename
