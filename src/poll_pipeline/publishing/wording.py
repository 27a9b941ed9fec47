"""The sentences that Slack messages and Events share. Pure."""

from poll_pipeline.model.reasons import Reason
from poll_pipeline.model.restarts import CRASH_LOOP, RESTARTED
from poll_pipeline.model.stacks import describe_stacks, place_of
from poll_pipeline.verdict import STALLS, Status, Verdict

REMOVALS: dict[str, str] = {
    Reason.DELETED: "was deleted",
    Reason.EVICTED: "was evicted",
    Reason.PREEMPTED: "was preempted",
    Reason.TIMED_OUT: "was stopped at its deadline",
}


def has_restarted(verdict: Verdict) -> bool:
    """Whether a message tells of a failure that the job has outlived."""
    return verdict.failure is not None and verdict.status is Status.RUNNING


def stuck_place(verdict: Verdict) -> str:
    """As in "save (train.py:88)". Empty unless it has stalled, and its stacks were read."""
    stacks = verdict.evidence.stacks if verdict.status in STALLS else ()
    waiting = [stack.frames for stack in stacks if stack.frames and not stack.bystander]
    own = (frames for frames in waiting if any(frame.user for frame in frames))
    return place_of(next(own, waiting[0] if waiting else ()))


def what_happened(verdict: Verdict, *more: str) -> list[str]:
    """The cause, then `more`, the place where it is stuck and the remedy. None repeats another."""
    cause = verdict.failure.summary if verdict.failure else ""
    of_restart = (
        advisory.summary for advisory in verdict.advisories if advisory.name in (RESTARTED, CRASH_LOOP)
    )
    summary = next(of_restart, "") if has_restarted(verdict) else verdict.summary
    facts = [summary, *more]
    facts = facts if any(cause in fact for fact in facts) else [cause, *facts]
    stacks = (verdict.gang and verdict.gang.stacks) or verdict.evidence.stacks
    places = {place_of(stack.frames) for stack in stacks if stack.frames and not stack.bystander}
    if verdict.status in STALLS and places and not any(place in " ".join(facts) for place in places):
        facts.append(describe_stacks(stacks))
    remedy = (verdict.gang and verdict.gang.culprit_remedy) or verdict.remedy
    facts.append(remedy.text if remedy else "")
    return [fact for fact in facts if fact]
