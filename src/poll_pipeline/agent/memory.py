"""Keeps a daemon's memory from growing with its threads and its node's cores."""

import ctypes
import platform

_M_ARENA_MAX = -8


def use_one_malloc_arena() -> None:
    """glibc gives threads up to eight arenas for each core, and each keeps what was once freed in it.

    They spare threads from waiting for each other, which under Python's own lock they do anyway.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
