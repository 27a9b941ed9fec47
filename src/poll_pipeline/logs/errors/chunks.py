"""Tells cheaply which parts of a log are worth splitting into lines."""

from collections import deque
from collections.abc import Iterable

from poll_pipeline.logs.errors.known import NEEDLES

CHUNK_BYTES = 256 << 10
# So many of the first chunks that may hold an error are split into lines, and so many of the last.
_MAX_CHUNKS = 16


def near_errors(chunks: Iterable[bytes]) -> list[bytes]:
    """The chunks that may hold an error, their neighbours, and the last."""
    first: list[bytes] = []
    last: deque[bytes] = deque(maxlen=_MAX_CHUNKS)
    held, wanted = b"", False
    for chunk in chunks:
        follows, wanted = wanted, may_hold_errors(chunk)
        if wanted or follows:
            (first if len(first) < _MAX_CHUNKS else last).extend(filter(None, (held, chunk)))
        held = b"" if wanted or follows else chunk
    return [*first, *last, *filter(None, [held])]


def may_hold_errors(data: bytes) -> bool:
    return any(needle in data for needle in NEEDLES)
