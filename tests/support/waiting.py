"""Wait for a condition instead of a fixed time."""

import time


def wait_for(condition, what, timeout=60, pause=0.05):
    """Return the first truthy value of `condition()`, or fail naming `what` was awaited."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g}s for {what}")
        time.sleep(pause)
    return value
