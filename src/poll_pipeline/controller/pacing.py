"""Keeps any one pause of the controller short, so that news of a pod never waits long behind routine work."""

import gc
import math

# Rounds are at most a quarter of a second apart, so this finishes the routine in half an interval.
_SECONDS_OF_ROUTINE_IN_A_ROUND = 0.5
_YOUNG_COLLECTIONS_TO_A_FULL_ONE = 5000


def share_of_round(total: int, interval: float, *, least: int) -> int:
    """How many a round takes on, of `total` chores that each fall due once an interval."""
    return max(least, math.ceil(total * _SECONDS_OF_ROUTINE_IN_A_ROUND / interval))


def collect_old_garbage_seldom() -> None:
    """A full collection stops every thread to walk the whole fleet, whose objects hold no cycles.

    By default Python makes one whenever a quarter of them has been replaced, which is in every interval.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_TO_A_FULL_ONE)
