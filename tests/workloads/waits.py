"""Waits on locks, pipes, a terminal and a filesystem."""

import fcntl
import mmap
import os
import time

from harness import FOREVER, compute, in_child, main, park


def take_lock(job):
    lock = os.open(job.dir / "dataset.lock", os.O_CREAT | os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_EX)


def idle_lock_holder(job):
    """Runs outside the workload that wants the lock."""
    take_lock(job)
    job.begin()
    park()


def working_lock_holder(job):
    """Runs outside the workload that wants the lock."""
    take_lock(job)
    job.begin()
    compute()


def flock_wait(job):
    job.begin()
    job.log_steps()
    job.last_words("waiting for the dataset lock")
    take_lock(job)


def deadlock(job):
    job.begin()
    job.log_steps()
    job.last_words("saving")
    park()


def flood(pipe):
    while True:
        os.write(pipe, bytes(4096))


def full_pipe(job):
    """The parent waits for its child to exit before it reads the child's output."""
    job.begin()
    job.log_steps()
    _, writer = os.pipe()
    job.last_words("running the converter")
    os.waitpid(in_child(flood, writer), 0)


def resting_pipe_reader(job):
    def read_then_rest():
        for _ in range(5):
            os.read(reader, 65536)
            time.sleep(job.window / 15)
        job.mark("steady")
        time.sleep(FOREVER)

    job.begin()
    reader, writer = os.pipe()
    in_child(read_then_rest)
    flood(writer)


def stdin_prompt(job):
    _, terminal = os.openpty()
    os.dup2(terminal, 0)
    job.begin()
    job.log_steps()
    job.last_words("Do you wish to run the custom code? [y/N]")
    input()


def open_shard(job):
    """Open a file of the filesystem that fuse.py serves from the same --dir."""
    return open(job.dir / "mount" / "shard", "rb", buffering=0)


def fuse_hung_read(job):
    job.begin()
    job.log_steps()
    with open_shard(job) as shard:
        job.last_words("reading the shard")
        shard.read(65536)


def fuse_slow_reads(job):
    job.begin()
    with open_shard(job) as shard:
        job.mark("steady")
        while shard.read(65536):
            pass


def fuse_slow_mapping(job):
    """As safetensors loads weights: page faults, which no byte counter shows."""
    job.begin()
    with open_shard(job) as shard, mmap.mmap(shard.fileno(), 2**32, prot=mmap.PROT_READ) as weights:
        job.mark("steady")
        for offset in range(0, len(weights), mmap.PAGESIZE):
            weights[offset]


if __name__ == "__main__":
    main(
        idle_lock_holder,
        working_lock_holder,
        flock_wait,
        deadlock,
        full_pipe,
        resting_pipe_reader,
        stdin_prompt,
        fuse_hung_read,
        fuse_slow_reads,
        fuse_slow_mapping,
    )
