"""Tells a process that may not be read from one that is merely exiting."""

from collections.abc import Sequence

from poll_pipeline.probes.stat import parse_exiting
from poll_pipeline.sources.machine import Proc


def any_truly_denied(proc: Proc, pids: Sequence[int]) -> bool:
    """Of the processes whose files were just denied, whether any lives on.

    As a process exits its files pass to root. Taken for blindness, that would cost every job with
    short-lived children a second window and its confidence, unless it is watched as root.
    """
    texts = proc.read([f"{pid}/stat" for pid in pids]).values() if pids else ()
    return any(text and not (isinstance(text, str) and parse_exiting(text)) for text in texts)
