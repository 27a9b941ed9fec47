"""A cgroup's memory.stat, memory.max and cpu.stat, in versions 1 and 2."""

from functools import lru_cache

from poll_pipeline.probes import ProbeError
from poll_pipeline.sample import Memory

# Shared memory and tmpfs are on the anonymous lists too.
_USER_MEMORY = ("active_anon", "inactive_anon", "unevictable")
_KERNEL_MEMORY = ("slab_unreclaimable", "pagetables", "kernel_stack", "sock")
# Version 1 shows "no limit" as the largest number that it can hold.
_NO_LIMIT = 1 << 62


# Local workloads often share a cgroup, and so a tick gives each of them the same text.
@lru_cache(maxsize=1)
def parse_memory(stat: str, maximum: str | None) -> Memory:
    """`maximum` is memory.max, which only version 2 has.

    The kubelet's working set includes active page cache, which grows whenever a data set is read twice.
    The kernel drops that before it kills anything, so here all page cache is left out.
    """
    fields = _fields(stat)
    try:
        if "hierarchical_memory_limit" in fields:
            limit = fields["hierarchical_memory_limit"]
            held = sum(fields[f"total_{name}"] for name in _USER_MEMORY)
        else:
            limit = _NO_LIMIT if maximum is None or maximum.strip() == "max" else int(maximum)
            held = sum(fields[name] for name in _USER_MEMORY)
            held += sum(fields.get(name, 0) for name in _KERNEL_MEMORY)
    except (KeyError, ValueError):
        raise ProbeError("the cgroup's memory files are malformed") from None
    return Memory(held, limit if 0 < limit < _NO_LIMIT else None)


@lru_cache(maxsize=1)
def parse_throttled(stat: str) -> float:
    """The seconds for which the CPU limit has held the group back, summed over the cores."""
    fields = _fields(stat)
    if "throttled_usec" in fields:
        return fields["throttled_usec"] / 1e6
    if "throttled_time" in fields:
        return fields["throttled_time"] / 1e9
    raise ProbeError("cpu.stat does not count throttling")


def _fields(text: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in text.split("\n"))
    return {name: int(value) for name, _, value in pairs if value.isdecimal() and len(value) <= 20}
