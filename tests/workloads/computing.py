"""Silent compute, in the shapes that are easy to miss."""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

from harness import FOREVER, burn, compute, in_child, in_thread, main


def begin_steadily(job):
    job.begin()
    job.mark("steady")


def silent_compute(job):
    begin_steadily(job)
    compute()


def bursts(job):
    begin_steadily(job)
    while True:
        compute(0.2 * job.window)
        time.sleep(0.6 * job.window)


def short_task(job):
    compute(job.window / 15)


def reaped_children(job):
    begin_steadily(job)
    while True:
        os.waitpid(in_child(short_task, job), 0)


def orphaned_children(job):
    begin_steadily(job)
    while True:
        os.waitpid(in_child(in_child, short_task, job), 0)
        time.sleep(job.window / 15)


def ignored_children(job):
    """With SIGCHLD ignored, the kernel adds a child's time to nobody's cutime."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    begin_steadily(job)
    while True:
        in_child(short_task, job)
        with contextlib.suppress(ChildProcessError):
            os.wait()


def main_thread_exited(job):
    begin_steadily(job)
    in_thread(compute)
    ctypes.CDLL(None).pthread_exit(None)


def pin_to_last_core():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def starved(job):
    """Beside `core-hog`, nice 19 is worth 1.5% of the core."""
    begin_steadily(job)
    pin_to_last_core()
    # Where the scheduler groups by session, only the group's niceness counts.
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text("19")
    os.nice(19)
    burn(FOREVER)


def core_hog(job):
    """Runs outside the workload `starved`."""
    pin_to_last_core()
    spin_loop(job)


def spin_loop(job):
    begin_steadily(job)
    while True:
        pass


if __name__ == "__main__":
    main(
        silent_compute,
        bursts,
        reaped_children,
        orphaned_children,
        ignored_children,
        main_thread_exited,
        starved,
        core_hog,
        spin_loop,
    )
