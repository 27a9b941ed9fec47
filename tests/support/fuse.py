"""A misbehaving FUSE mount for tests."""

import contextlib
import functools
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.processes import Sessions, workload_command


class Mount(NamedTuple):
    path: Path  # leads into the mount from any process, by a link through /proc
    mountpoint: Path  # the real mount point, for a command that is prefixed with `enter`
    enter: list[str]


@functools.cache
def why_no_fuse():
    """None where a FUSE filesystem can be mounted."""
    if os.geteuid() != 0:
        return "mounting FUSE needs root"
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "mounting FUSE needs /dev/fuse"
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        return "mounting FUSE needs CAP_SYS_ADMIN"
    return None


def skip_outside_ci(reason):
    """Skip if there is a reason to. CI must run everything, so there it is a failure."""
    if reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@contextlib.contextmanager
def fuse_mount(mode, directory):
    """Serve a mode of workloads/fuse.py, such as `hung-lookups`. Leaving frees every waiter."""
    skip_outside_ci(why_no_fuse())
    with Sessions() as sessions:
        pid = sessions.start(workload_command(f"fuse.py {mode}", dir=directory), directory / "fuse.log")
        sessions.wait_for((directory / "mount").is_symlink, "the FUSE mount")
        yield Mount(directory / "mount", directory / "mountpoint", ["nsenter", "--mount", f"--target={pid}"])
