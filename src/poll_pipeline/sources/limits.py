"""How much of one workload a tick will read, so that a runaway cannot make it late or exhaust its memory."""

from poll_pipeline.model.sample import Unreadable

MAX_FILES = 5000
MAX_THREADS = 50_000
MAX_DESCRIPTORS = 200_000
MAX_SOCKETS = 120_000
# Of each kind of log, for the owner's patterns.
MAX_SEARCHED_BYTES = 4 << 20
MAX_SEARCHED_LINES = 20_000
MAX_SEARCHED_FILES = 128


def too_many(things: str, most: int) -> Unreadable:
    return Unreadable(f"it has over {most:,} {things}, which are not read", f"see whether it leaks {things}")
