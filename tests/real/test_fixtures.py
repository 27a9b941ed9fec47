"""The rig's own promises: other tests lean on them."""

import re
from pathlib import Path

import psutil
import pytest

from tests.support.fuse import fuse_mount
from tests.support.processes import Sessions, workload_command
from tests.support.waiting import wait_for


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failing_test_leaves_no_child_behind(tmp_path):
    children = []

    def fail_beside_a_workload():
        with Sessions() as sessions:
            pid = sessions.start(workload_command("waits.py full-pipe", window=0.1), tmp_path / "log")
            children.extend(wait_for(psutil.Process(pid).children, "the child"))
            raise RuntimeError

    with pytest.raises(RuntimeError):
        fail_beside_a_workload()
    assert wait_for(lambda: all(map(has_ended, children)), "the child to end")


def test_a_hung_mount_blocks_stat_until_it_is_taken_down(tmp_path):
    with Sessions() as sessions:
        with fuse_mount("hung-lookups", tmp_path) as mount:
            stat = psutil.Process(sessions.start(["stat", mount.path / "train.log"], tmp_path / "log"))
            wchan = Path(f"/proc/{stat.pid}/wchan")
            sessions.wait_for(lambda: re.search("request_wait_answer|fuse", wchan.read_text()), "a hang")
            assert not mount.mountpoint.is_mount(), "the mount leaked out of its namespace"
        assert wait_for(lambda: has_ended(stat), "stat to be freed")
