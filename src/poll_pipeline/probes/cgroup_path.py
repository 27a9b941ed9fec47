"""/proc/PID/cgroup, as far as it tells which container a process is in."""

import re

# cgroupfs writes the pod's uid with dashes and systemd with underscores. A static pod's has neither.
_POD = re.compile(r"pod[0-9a-f_-]{32,36}")
_CONTAINER = re.compile(r"(conmon-)?(?<![0-9a-f])([0-9a-f]{64})(?![0-9a-f])")


def parse_container_id(text: str) -> str | None:
    """The runtime's id of the container, on cgroup v1 or v2, or None for a process in none.

    Only the first id below the pod counts: one above it is that of a node which is itself a container, and
    one further down is the workload's own choice. A path that is relative to a reader in the same pod names
    no pod.
    """
    pod = _POD.search(text)
    container = _CONTAINER.search(text[pod.end() :].partition("\n")[0] if pod else text)
    # CRI-O's monitor bears the container's id, but lives among the node's own files.
    return container[2] if container and not container[1] else None
