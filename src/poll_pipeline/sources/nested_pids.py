"""A pid file holds the PID that the container sees, and a node's /proc shows another."""

from dataclasses import replace

from poll_pipeline.probes.nspid import parse_nspid
from poll_pipeline.sources import jobs
from poll_pipeline.sources.cursor import Job
from poll_pipeline.sources.machine import Listing, Proc

# A file this fresh, by a clock that may be a file server's, can name a process that the listing missed.
_FRESH_SECONDS = 5.0


def job_from_nested_pid_file(
    proc: Proc, job: Job | None, pid_file: jobs.PidFile, listing: Listing
) -> Job | None:
    """`listing` holds only the container's processes."""
    if pid_file.pid is None or pid_file.mtime is None:
        return job
    if job and job.named_at == pid_file.mtime:
        return job
    pid = _outer_pid(proc, pid_file.pid, listing)
    if pid is None:
        fresh = abs(listing.wall - pid_file.mtime) < _FRESH_SECONDS
        return job if fresh else Job(pid_file.pid, None, named_at=pid_file.mtime)
    if job and job.pid == pid and jobs.main_process(job, listing.processes):
        return replace(job, named_at=pid_file.mtime)
    return jobs.job_from_pid(pid, listing.processes, pid_file.mtime)


def _outer_pid(proc: Proc, inner: int, listing: Listing) -> int | None:
    oldest_first = sorted(listing.processes.values(), key=lambda process: (process.starttime, process.pid))
    texts = proc.read([f"{process.pid}/status" for process in oldest_first]).values()
    chains = [parse_nspid(text) for text in texts if text and isinstance(text, str)]
    # The container's namespace is that of its first process. Others may have made deeper ones.
    depth = len(chains[0]) if chains else 0
    return next((chain[0] for chain in chains if chain[depth - 1 : depth] == (inner,)), None)
