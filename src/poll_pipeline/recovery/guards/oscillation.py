"""Against a loop of restart and failure: warm-up grace, back-off, and a cap for each owner."""

import math
from collections.abc import Mapping

from poll_pipeline.recovery.jobs import Job
from poll_pipeline.recovery.policy import Oscillation
from poll_pipeline.recovery.state import Attempts

_MAX_DOUBLINGS = 64  # Past any max_back_off, and short of overflowing a float.


def warm_at(guard: Oscillation, job: Job) -> float:
    return job.started + guard.warm_up if guard.enabled else -math.inf


def rested_at(guard: Oscillation, attempts: Attempts | None) -> float:
    if not guard.enabled or attempts is None:
        return -math.inf
    doubled = guard.back_off * 2.0 ** min(attempts.count - 1, _MAX_DOUBLINGS)
    return attempts.last + min(doubled, guard.max_back_off)


def exhausted(guard: Oscillation, attempts: Attempts | None) -> bool:
    return guard.enabled and attempts is not None and attempts.count >= guard.max_attempts


def remembered(
    guard: Oscillation, now: float, attempts: Mapping[str, Attempts], jobs: Mapping[str, Job]
) -> dict[str, Attempts]:
    """The counts that still hold.

    One success resets nothing, since a flapping job has many. Nor does age alone: a job that was left to a
    person stays so until it is seen to work, or is gone.
    """
    return {
        owner: record
        for owner, record in attempts.items()
        if now < record.last + guard.forget_after or (owner in jobs and not jobs[owner].progressing)
    }
