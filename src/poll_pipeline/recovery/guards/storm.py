"""Against a storm of checkpoints: evictions are staggered, so that the checkpoints on SIGTERM are."""

from collections.abc import Iterable

from poll_pipeline.recovery.policy import Storm
from poll_pipeline.recovery.state import Plan, Stage

_ABOUT_TO_EVICT = frozenset({Stage.CONFIRMING, Stage.SAVING, Stage.EVICTING})


def holds(guard: Storm, now: float, last_eviction: float | None, others: Iterable[Plan]) -> bool:
    """Whether another plan has the turn, or had it too recently.

    The stagger runs from an eviction that was accepted, so one that is refused costs the others nothing.
    """
    if not guard.enabled:
        return False
    if last_eviction is not None and now < last_eviction + guard.stagger:
        return True
    return any(plan.stage in _ABOUT_TO_EVICT for plan in others)
