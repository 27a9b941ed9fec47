"""The whole policy in a world that does anything: lost answers, restarts, 429s, jobs that come and go."""

from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from poll_pipeline.recovery.decisions import Task
from tests.recovery.rig import GUARDS, Controller, healthy, policy, wedged

PODS, GPUS, CAP = 6, 32, 2
EVENTS = st.tuples(
    st.sampled_from(
        ["wedge"] * 4 + ["wait"] * 6 + ["heal", "delete", "protect", "crash", "lose", "fail", "toggle"]
    ),
    st.sampled_from("abcde"),
    st.integers(1, 7),
    st.sampled_from([0, 15, 90, 2000]),
)


def happen(controller, generation, kind, owner, size):
    match kind:
        case "wedge":
            controller.see(wedged(owner, pods=size, gpus=size, generation=generation, at=controller.now))
        case "heal":
            controller.see(healthy(owner, generation=generation))
        case "delete":
            controller.jobs.pop(owner, None)
        case "protect" if owner in controller.jobs:
            controller.protected ^= {pod.uid for pod in controller.jobs[owner].pods[:size]}
        case "crash":
            controller.restart()
        case "fail":
            controller.failing ^= {list(Task)[size % 3]}
        case "toggle" if size == 1:
            controller.policy = controller.policy.model_copy(
                update={"enabled": not controller.policy.enabled}
            )


@settings(deadline=None, max_examples=200)
@given(st.sets(st.sampled_from(GUARDS)), st.lists(EVENTS, min_size=30, max_size=80))
def test_the_budget_is_never_exceeded_and_never_leaks_and_no_pod_is_evicted_twice(guards, events):
    chosen = {
        guard: {"max_attempts": CAP, "forget_after": "100h"} if guard == "oscillation" else {}
        for guard in guards
    }
    controller = Controller(policy(budget={"pods": PODS, "gpus": GPUS}, **chosen))
    outcomes = []
    for generation, (kind, owner, size, seconds) in enumerate(events):
        happen(controller, generation, kind, owner, size)
        controller.now += seconds
        for _ in range(size):
            actions = controller.step([] if kind in ("lose", "crash") else outcomes)
            reserved = [pod for plan in controller.state.plans for pod in plan.pods]
            assert len(reserved) <= PODS
            assert sum(pod.gpus for pod in reserved) <= GPUS
            for action in actions:
                assert set(action.pods) <= set(reserved) & set(controller.jobs[action.owner].pods)
                assert action.task is not Task.EVICT or controller.state.breaker.position != "open"
            outcomes = [controller.perform(action) for action in actions]

    assert set(Counter(uid for *_, uid in controller.evictions).values()) <= {1}
    if "oscillation" in guards:
        assert all(controller.reasons(owner).count("evicting") <= CAP for owner in "abcde")

    # With no new work and no more answers, every reservation comes back by itself.
    controller.see(*(replace(job, opted_in=False) for job in controller.jobs.values()))
    for _ in range(3):
        controller.now += 3600
        controller.step()
    assert controller.state.plans == ()
    assert controller.state.breaker.trial is None
