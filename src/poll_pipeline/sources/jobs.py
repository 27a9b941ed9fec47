"""Finds a named main process, and follows the processes that belong to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from poll_pipeline.probes.stat import Stat, parse_exit
from poll_pipeline.probes.status import parse_status
from poll_pipeline.sources.cursor import Job
from poll_pipeline.sources.errand import attempt
from poll_pipeline.sources.machine import Files, Listing, Proc, ReadError, Span, text_of
from poll_pipeline.sources.roles import Identity
from poll_pipeline.verdict import Exit


class PidFile(NamedTuple):
    """`pid` is None while the file is missing or empty, as it is before a launch."""

    pid: int | None
    mtime: float | None = None


def read_pid_file(files: Files, path: str, purpose: str) -> PidFile:
    found = files.find((), (path,), purpose)
    if not found:
        return PidFile(None)
    if not found[0].regular:
        raise ReadError(
            "the pid file is not a regular file", "give pid_file the file that holds the job's PID"
        )
    (data,) = files.read([Span(found[0].path, 0, 256)], purpose)
    words = data.decode("utf-8-sig", errors="replace").split()
    if not words:
        return PidFile(None)
    if not (words[0].isascii() and words[0].isdigit() and int(words[0]) > 0):
        raise ReadError(
            "the pid file does not start with a PID", "write only the job's PID to it, in ASCII digits"
        )
    return PidFile(int(words[0]), found[0].mtime)


def main_process(job: Job, processes: Mapping[int, Stat]) -> Stat | None:
    process = processes.get(job.pid)
    return process if process and process.starttime == job.start else None


def job_from_pid(pid: int, processes: Mapping[int, Stat], named_at: float | None = None) -> Job:
    return Job(pid, processes[pid].starttime if pid in processes else None, named_at=named_at)


def job_from_pid_file(job: Job | None, pid_file: PidFile, processes: Mapping[int, Stat]) -> Job | None:
    if pid_file.pid is None:
        return job
    if job and job.pid == pid_file.pid:
        unchanged = job.named_at == pid_file.mtime or job.pid not in processes
        if unchanged or main_process(job, processes):
            return job
    return job_from_pid(pid_file.pid, processes, pid_file.mtime)


def job_from_match(
    job: Job | None, processes: Mapping[int, Stat], identities: Mapping[int, Identity]
) -> Job | None:
    """The oldest match. Forked workers share their parent's command line, so they are no relaunch."""
    former = job.members if job else {}
    matches = [
        process
        for pid, process in processes.items()
        if identities[pid].matches and not process.ended and former.get(pid) != process.starttime
    ]
    first = min(matches, key=lambda process: (process.starttime, process.pid), default=None)
    return Job(first.pid, first.starttime) if first else job


def follow(job: Job, listing: Listing) -> Job:
    """Bring the members up to date: the main process, the session that it leads, and their descendants."""
    processes = listing.processes
    pending = [
        pid for pid, start in job.members.items() if pid in processes and processes[pid].starttime == start
    ]
    # A session keeps its leader's PID from being reused, so a stranger under it means the session is over.
    if job.pid not in processes or main_process(job, processes):
        pending += listing.sessions.get(job.pid, ())
    if main_process(job, processes):
        pending.append(job.pid)
    members: dict[int, int] = {}
    while pending:
        pid = pending.pop()
        if pid not in members:
            members[pid] = processes[pid].starttime
            pending += listing.children.get(pid, ())
    return job if members == job.members else replace(job, members=members)


def exit_of(proc: Proc, zombie: Stat) -> Exit | None:
    """None if it was reaped in the meantime, or its exit code is withheld."""
    texts = proc.read([f"{zombie.pid}/stat", f"{zombie.pid}/status", "self/status"])

    def parse() -> Exit | None:
        theirs, ours = (parse_status(text_of(texts, f"{owner}/status")).ids for owner in (zombie.pid, "self"))
        return parse_exit(text_of(texts, f"{zombie.pid}/stat"), own_user=theirs == ours)

    ending = attempt(parse)
    return ending if isinstance(ending, Exit) else None
