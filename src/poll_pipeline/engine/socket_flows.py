"""Sorts a tick's socket traffic into what goes somewhere, and the background traffic that a hung job keeps up too.

A connection that the job made to an outsider always counts. One among its own processes or with its gang
counts from half the floor. One that it accepted counts if that much comes in, since its answers may be to scrapes.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from poll_pipeline.model.sample import Link, Network, Traffic, Unreadable

# As multiples of the network's floor. Heartbeats are many small streams, and work is at least one large one.
_WORK_ON_ONE_SOCKET = 0.5
# No scrape and no number of heartbeats comes to this.
BULK = 128


@dataclass(frozen=True, slots=True)
class SocketFlows:
    progress: Traffic
    # Heartbeats among the job's own processes and ranks, and its answers to scrapes and probes.
    background: Traffic
    # That of the processes that never count.
    ignored: Traffic
    # It has called somebody new.
    dialled: bool


def socket_flows(
    before: Mapping[int, Traffic] | None, network: Network, gang: Collection[str], floor_bytes: float
) -> SocketFlows | None:
    """`floor_bytes` is what the network's floor comes to over this tick."""
    if before is None or isinstance(network.sockets, Unreadable):
        return None
    progress, background, ignored, dialled = [0, 0], [0, 0], [0, 0], False
    for socket in network.sockets:
        last = before.get(socket.inode, (0, 0))
        received, sent = max(0, socket.received - last[0]), max(0, socket.acknowledged - last[1])
        if not (received or sent):
            continue
        if not socket.counted:
            total = ignored
        elif socket.link is Link.OWN or socket.peer_address in gang:
            total = progress if max(received, sent) >= _WORK_ON_ONE_SOCKET * floor_bytes else background
        elif socket.link is Link.ACCEPTED:
            total = progress if received >= _WORK_ON_ONE_SOCKET * floor_bytes else background
        else:
            total, dialled = progress, dialled or socket.inode not in before
        total[0] += received
        total[1] += sent
    if max(background) >= BULK * floor_bytes:
        progress, background = [progress[0] + background[0], progress[1] + background[1]], [0, 0]
    return SocketFlows(Traffic(*progress), Traffic(*background), Traffic(*ignored), dialled)
