"""Against a cascade of evictions: none while earlier replacements still wait for nodes."""

from collections.abc import Iterable, Mapping

from poll_pipeline.recovery.jobs import Job
from poll_pipeline.recovery.policy import Cascade
from poll_pipeline.recovery.state import Plan


def waiting_for(guard: Cascade, now: float, others: Iterable[Plan], jobs: Mapping[str, Job]) -> str | None:
    """The owner whose pending replacement holds up further evictions, if any."""
    if not guard.enabled:
        return None
    for plan in others:
        if plan.evicted_at is None or now >= plan.evicted_at + guard.pending_limit:
            continue
        job = jobs.get(plan.owner)
        if job is None or job.pending or not job.pods or any(pod.uid in plan.evicted for pod in job.pods):
            return plan.owner
    return None
