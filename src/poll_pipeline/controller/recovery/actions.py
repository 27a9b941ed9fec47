"""Does what the policy asks: confirm, save the evidence, evict."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from poll_pipeline.controller.recovery.crews import Crew
from poll_pipeline.controller.recovery.evidence import save_evidence
from poll_pipeline.controller.recovery.inquiries import Inquiries
from poll_pipeline.controller.recovery.observer import ask_agents, surest_first
from poll_pipeline.controller.view import FleetView, Means
from poll_pipeline.fleet.terms import advances, has_advisory
from poll_pipeline.kube.client import ApiError
from poll_pipeline.kube.evictions import REFUSED_FOR_NOW, evict
from poll_pipeline.pod import Pod
from poll_pipeline.recovery import jobs
from poll_pipeline.recovery.decisions import Action, Outcome, Result, Task
from poll_pipeline.verdict import STALLS, Confidence, Status, Verdict

_log = logging.getLogger(__name__)
# A gang goes at once, so that its ranks checkpoint together and none crashes of a peer's absence first.
_EVICTORS = 16


def _may_be_working(verdict: Verdict) -> bool:
    """A rank that computes in bursts is often caught in a pause. A true victim has a suspect by now."""
    unsuspected = verdict.status is Status.RUNNING and not verdict.suspect
    return advances(verdict) or (unsuspected and not has_advisory(verdict, "collective-spin"))


class Hands:
    """For one round, on the pods as that round saw them."""

    def __init__(self, means: Means, evidence_name: str, view: FleetView, crews: Mapping[str, Crew]) -> None:
        self._means = means
        self._evidence_name = evidence_name
        self._view = view
        self._crews = crews
        # A new one, since an eviction must not rest on an old answer.
        self._inquiries = Inquiries(means.kube, lifetime=0)
        # The runs of a sweep that go in one round draw on the same backoffLimit.
        self._cleared: list[Pod] = []
        self._answers: dict[str, list[Verdict]] = {}

    def perform(self, action: Action) -> Outcome:
        crew = self._crews[action.owner]
        if action.task is Task.EVICT:
            return self._evict(action, crew.members[0].pod.namespace)
        worked = self._confirm(crew) if action.task is Task.CONFIRM else self._save(crew)
        return Outcome(action, Result.OK if worked else Result.FAILED)

    def _confirm(self, crew: Crew) -> bool:
        if self._inquiries.obstacle(crew, beside=self._cleared):
            return False
        answers = surest_first(filter(None, ask_agents(self._view, crew.pods)))
        if len(answers) < len(crew.pods) or any(map(_may_be_working, answers)):
            return False
        judged = surest_first(member.verdict for member in crew.live)[0]
        again = next(answer for answer in answers if answer.workload.uid == judged.workload.uid)
        as_sure = again.confidence is Confidence.HIGH or judged.confidence is Confidence.LOW
        if again.status not in STALLS or not as_sure:
            return False
        self._cleared += crew.pods
        self._answers[crew.key] = answers
        return True

    def _save(self, crew: Crew) -> bool:
        means = self._means
        try:
            save_evidence(means.kube, means.namespace, self._evidence_name, crew.key, self._answers[crew.key])
        except ApiError as error:
            _log.warning("cannot save the evidence on %s: %s", crew.key, error)
            return False
        return True

    def _evict(self, action: Action, namespace: str) -> Outcome:
        # A gang is not broken up if it is plain beforehand that one of its pods would stay.
        for rehearse in (True, False) if len(action.pods) > 1 else (False,):
            with ThreadPoolExecutor(_EVICTORS) as evictors:
                results = list(evictors.map(partial(self._evict_pod, namespace, rehearse), action.pods))
            if failures := set(results) - {Result.OK}:
                gone = (pod.uid for pod, r in zip(action.pods, results, strict=True) if r is Result.OK)
                result = Result.BLOCKED if Result.BLOCKED in failures else Result.FAILED
                return Outcome(action, result, frozenset(() if rehearse else gone))
        return Outcome(action, Result.OK)

    def _evict_pod(self, namespace: str, rehearse: bool, pod: jobs.Pod) -> Result:
        if not self._view.leading():
            return Result.FAILED
        try:
            evict(self._means.kube, namespace, pod.name, pod.uid, rehearse=rehearse)
        except ApiError as error:
            if error.status == REFUSED_FOR_NOW:
                return Result.BLOCKED
            _log.warning("cannot evict %s/%s: %s", namespace, pod.name, error)
            return Result.FAILED
        return Result.OK
