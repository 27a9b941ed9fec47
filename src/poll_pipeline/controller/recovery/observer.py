"""Describes each job to the policy. No bad news counts unless the pod's agent has confirmed it."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from poll_pipeline.controller.recovery.crews import Crew, created, has_opted_in, successor
from poll_pipeline.controller.recovery.inquiries import Inquiries
from poll_pipeline.controller.view import FleetView, Member
from poll_pipeline.fleet.terms import advances
from poll_pipeline.pod import Pod, seconds
from poll_pipeline.published import worst_first
from poll_pipeline.recovery import jobs
from poll_pipeline.recovery.jobs import Job
from poll_pipeline.recovery.policy import Policy
from poll_pipeline.recovery.state import Plan, State
from poll_pipeline.settings import ANNOTATION_PREFIX
from poll_pipeline.verdict import STALLS, Confidence, Status, Verdict

_PROFILE = f"{ANNOTATION_PREFIX}profile"
_CALLERS = 16
# An agent works out the last progress from two clocks, so it wavers. The breaker would count the job again.
_WAVERING = 5.0


def ask_agents(view: FleetView, pods: Sequence[Pod]) -> list[Verdict | None]:
    with ThreadPoolExecutor(_CALLERS) as callers:
        return list(callers.map(view.confirm, pods))


def surest_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """A gang's first verdict stands for it: a sure stall comes before the doubtful wedges of its victims."""
    return sorted(
        worst_first(verdicts), key=lambda v: not (v.status in STALLS and v.confidence is Confidence.HIGH)
    )


class Observer:
    def __init__(self, policy: Policy, inquiries: Inquiries, profile: str) -> None:
        self._policy = policy
        self._inquiries = inquiries
        self._profile = profile
        self._jobs: dict[str, Job] = {}
        # The last pods seen of each job that has a plan. Until they are replaced, only they name its owner.
        self.last_pods: dict[str, list[Pod]] = {}

    def observe(self, view: FleetView, crews: Mapping[str, Crew], state: State, now: float) -> list[Job]:
        self._inquiries.forget_old_answers()
        plans = {plan.owner: plan for plan in state.plans}
        vacant = {key: Crew(key, key, is_gang=False) for key in plans}
        last_pods, found = {}, {}
        for key, crew in (vacant | dict(crews)).items():
            plan = plans.get(key)
            job = self._steadied(_as_seen(crew, plan, now))
            if plan or job.stalled:
                last_pods[key] = crew.pods or self.last_pods.get(key) or _planned_or_later(crew, plan)
                job = self._vetted(job, crew, plan) if crew.live else self._podless(job, last_pods[key])
            attempts = state.attempts.get(key)
            forgettable = attempts and now >= attempts.last + self._policy.oscillation.forget_after
            if (plan and plan.attempted is not None) or forgettable:
                job = replace(job, progressing=_is_progressing(view, crew, plan))
            if crew.live or plan:
                found[key] = job
        self._jobs, self.last_pods = found, last_pods
        return list(found.values())

    def _steadied(self, job: Job) -> Job:
        before = self._jobs.get(job.owner)
        if before and before.troubled and abs(before.last_progress - job.last_progress) < _WAVERING:
            return replace(job, last_progress=before.last_progress)
        return job

    def _vetted(self, job: Job, crew: Crew, plan: Plan | None) -> Job:
        """Adds what only a job that might be evicted needs."""
        verdicts = [member.verdict for member in crew.live if member.confirmed]
        job = replace(
            job,
            opted_in=all(map(has_opted_in, crew.pods)),
            started_by_hand=any(verdict.workload.pid is not None for verdict in verdicts),
            idle_by_design=any(map(self._is_service, crew.pods)) or any(v.reason == "idle" for v in verdicts),
        )
        # The retries that a gang's first pods have used up were reckoned with, and the rest must follow.
        if plan and plan.attempted is not None and {pod.uid for pod in plan.pods} - _uids(crew):
            return replace(job, replaceable=True)
        obstacle = self._inquiries.obstacle(crew) if job.opted_in else None
        return replace(job, replaceable=obstacle is None, obstacle=obstacle)

    def _podless(self, job: Job, last_pods: Sequence[Pod]) -> Job:
        ending = self._inquiries.ending(last_pods)
        if ending is None:
            return job
        return replace(job, status=ending, given_up=ending is Status.DEAD, pending=False)

    def _is_service(self, pod: Pod) -> bool:
        profile = pod.annotations.get(_PROFILE, self._profile)
        return profile == "service" or (profile != "job" and pod.is_service)


def _as_seen(crew: Crew, plan: Plan | None, now: float) -> Job:
    verdicts = surest_first(member.verdict for member in crew.live if member.confirmed)
    lead = verdicts[0] if verdicts else None
    status = _status(crew.live, verdicts) if crew.live else _status_without_pods(crew, plan)
    troubled = [verdict for verdict in verdicts if verdict.status in STALLS or verdict.suspect]
    # Of most jobs the policy needs only to know that they exist, and reading their pods is most of the work.
    pods = crew.pods if plan or troubled else []
    return Job(
        owner=crew.key,
        family=crew.family,
        pods=tuple(map(_for_the_plan, pods)),
        status=status,
        confidence=lead.confidence if lead else None,
        since=lead.since.timestamp() if lead else now,
        suspect=bool(troubled),
        last_progress=min(map(_fell_quiet, troubled), default=now),
        started=max(map(_started, pods), default=now),
        pending=any(map(_is_pending, pods)) if crew.live else status is Status.UNKNOWN,
    )


def _status(live: Sequence[Member], confirmed: Sequence[Verdict]) -> Status:
    if len(confirmed) < len(live):
        well = all(member.verdict.status is Status.RUNNING for member in live)
        return Status.RUNNING if well else Status.UNKNOWN
    lead = confirmed[0]
    if lead.status not in STALLS:
        return lead.status
    agreed = lead.gang.status in STALLS if lead.gang else all(v.status in STALLS for v in confirmed)
    return lead.status if agreed else Status.UNKNOWN


def _status_without_pods(crew: Crew, plan: Plan | None) -> Status:
    """One run of a sweep is done long before its Job is."""
    latest = successor(crew.members, plan) if plan and not crew.is_gang else None
    succeeded = latest and latest.pod.status.get("phase") == "Succeeded" and latest.pod.disruption is None
    return Status.DONE if succeeded else Status.UNKNOWN


def _planned_or_later(crew: Crew, plan: Plan | None) -> list[Pod]:
    """Ended pods of earlier runs may linger under the same key, and say nothing of this one."""
    if plan is None:
        return []
    planned, latest = {pod.uid for pod in plan.pods}, successor(crew.members, plan)
    return [member.pod for member in crew.members if member.pod.uid in planned or member is latest]


def _is_progressing(view: FleetView, crew: Crew, plan: Plan | None) -> bool:
    """An annotation can't tell: all the reasons of healthy work count as one there, `quiet` too."""
    remaining = {pod.uid for pod in plan.remaining} if plan else set()
    # While half a gang is left, the first lines of the other half's replacements prove nothing.
    pods = [pod for pod in crew.pods if pod.uid in remaining] or crew.pods
    verdicts = [verdict for verdict in ask_agents(view, pods) if verdict]
    all_well = len(verdicts) == len(pods) and all(v.status not in STALLS for v in verdicts)
    return all_well and any(map(advances, verdicts))


def _uids(crew: Crew) -> set[str]:
    return {pod.uid for pod in crew.pods}


def _for_the_plan(pod: Pod) -> jobs.Pod:
    gpus = sum(container.gpus for container in pod.containers if not container.is_init)
    working = pod.container(None)
    return jobs.Pod(pod.name, pod.uid, gpus, (working and working.id) or "")


def _fell_quiet(verdict: Verdict) -> float:
    if verdict.last_progress:
        return verdict.last_progress.timestamp()
    return verdict.time.timestamp() - (verdict.quiet_seconds or 0.0)


def _started(pod: Pod) -> float:
    working = pod.container(None)
    running = working.status.get("state", {}).get("running", {}) if working else {}
    return seconds(running.get("startedAt")) or created(pod)


def _is_pending(pod: Pod) -> bool:
    return not any(container.id for container in pod.containers)
