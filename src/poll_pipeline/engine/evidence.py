"""Gathers what a verdict shows for itself."""

import heapq
from collections import Counter
from dataclasses import replace

from poll_pipeline.engine.finding import Finding
from poll_pipeline.engine.history import History
from poll_pipeline.engine.signals.track import rounded
from poll_pipeline.model.gpu_use import LOWEST_PEER_PORT
from poll_pipeline.model.sample import Detail, Readings, Socket, Unreadable
from poll_pipeline.verdict import Blindness, Evidence, Signal, SocketEvidence

# A verdict must fit in an annotation and on a screen, and a job can hold thousands of sockets.
_MAX_SOCKETS = 10


def gather_evidence(history: History, readings: Readings, finding: Finding) -> Evidence:
    detail = readings.detail or Detail()
    signals = {signal.value: history.track(signal).evidence(readings.clock) for signal in Signal}
    signals["cpu"] = replace(signals["cpu"], starved=rounded(history.advisors.cpu_starved.latest, 3))
    unreadable: dict[str, object] = {track.signal.value: track.unreadable for track in history.tracks}
    unreadable |= {
        "sockets": detail.sockets,
        "threads": detail.waits_denied,
        "stacks": history.looks.unreadable,
        "sampling": history.spin.refusal,
        # Outside a container there is often no cgroup to read, and seldom a limit.
        "memory": history.container_id and readings.resources and readings.resources.memory,
    }
    return Evidence(
        **signals,
        sockets=_telling_sockets(detail, finding.blamed_socket),
        threads={wait.value: count for wait, count in Counter(t.wait for t in detail.threads).most_common()},
        vetoes=finding.vetoes,
        stacks=finding.stacks,
        ranks=finding.ranks,
        peer_wait=history.inquiry.slow.peer_wait() if history.inquiry.slow else None,
        doubts=finding.doubts,
        blind=tuple(
            Blindness(name, problem.why, problem.mend)
            for name, problem in unreadable.items()
            if isinstance(problem, Unreadable)
        ),
    )


def _telling_sockets(detail: Detail, blamed: Socket | None) -> tuple[SocketEvidence, ...]:
    """The blamed socket comes first, then outside ones that have bytes queued."""
    if isinstance(detail.sockets, Unreadable):
        return ()
    ranked = heapq.nsmallest(
        _MAX_SOCKETS, detail.sockets, key=lambda s: (s != blamed, s.inside, not (s.rx_queue or s.tx_queue))
    )
    # One that may lead to a rank elsewhere keeps a gang from being called hung, so it is never left out.
    to_peers = (s for s in detail.sockets if not s.own and s.peer_port >= LOWEST_PEER_PORT)
    if (to_peer := next(to_peers, None)) and to_peer not in ranked:
        ranked[-1] = to_peer
    return tuple(SocketEvidence(s.peer, s.state, s.rx_queue, s.tx_queue, s.pid) for s in ranked)
