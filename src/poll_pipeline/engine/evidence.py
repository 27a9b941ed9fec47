"""Gathers what a verdict shows for itself."""

from collections import Counter

from poll_pipeline.engine.finding import Finding
from poll_pipeline.engine.history import History
from poll_pipeline.sample import Detail, Readings, Socket, Unreadable
from poll_pipeline.verdict import (
    AgeEvidence,
    Blindness,
    CpuEvidence,
    Evidence,
    GpuEvidence,
    IoEvidence,
    NetworkEvidence,
    SocketEvidence,
)

# A verdict must fit in an annotation and on a screen, and a job can hold thousands of sockets.
_MOST_SOCKETS = 10


def no_evidence(failure: Unreadable | None = None) -> Evidence:
    """The evidence of a tick on which nothing was read."""
    return Evidence(
        logs=AgeEvidence(),
        outputs=AgeEvidence(),
        gpu=GpuEvidence(),
        cpu=CpuEvidence(),
        network=NetworkEvidence(),
        io=IoEvidence(),
        sockets=(),
        threads={},
        vetoes=(),
        blind=(Blindness("all", failure.why, failure.mend),) if failure else (),
    )


def gather_evidence(history: History, readings: Readings, finding: Finding) -> Evidence:
    clock, cpu, detail = readings.clock, history.cpu, readings.detail or Detail()
    received, sent = history.network.rates or (None, None)
    unreadable: dict[str, object] = {track.signal.value: track.unreadable for track in history.tracks}
    unreadable |= {"sockets": detail.sockets, "threads": detail.waits_denied}
    return Evidence(
        logs=AgeEvidence(history.logs.state, history.logs.age(clock)),
        outputs=AgeEvidence(history.outputs.state, history.outputs.age(clock)),
        gpu=GpuEvidence(history.gpu.state, history.gpu.utilization),
        cpu=CpuEvidence(
            cpu.state,
            _rounded(cpu.cores, 3),
            _rounded(cpu.floor, 3),
            round(cpu.running_max, 3),
            _rounded(history.advisors.cpu_starved.latest, 3),
        ),
        network=NetworkEvidence(history.network.state, _rounded(received, 1), _rounded(sent, 1)),
        io=IoEvidence(history.io.state, _rounded(history.io.rate, 1)),
        sockets=_telling_sockets(detail, finding.blamed_socket),
        threads=dict(Counter(thread.wait.value for thread in detail.threads).most_common()),
        vetoes=finding.vetoes,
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
    ranked = sorted(detail.sockets, key=lambda s: (s != blamed, s.inside, not (s.rx_queue or s.tx_queue)))
    return tuple(
        SocketEvidence(s.peer, s.state, s.rx_queue, s.tx_queue, s.pid) for s in ranked[:_MOST_SOCKETS]
    )


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
