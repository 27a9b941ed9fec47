"""What one member's verdict says, in the terms in which the gang's rules are stated."""

from poll_pipeline.verdict import STALLS, Confidence, SignalState, Status, Verdict

_WORK = frozenset({"logging", "writing-outputs", "gpu-busy", "cpu-bound", "transferring", "io-bound"})
_WEDGES = frozenset({"upload-stuck", "close-wait-unread", "peer-silent", "transfer-abandoned"})
# No peer can bring these about.
_OWN_FAULTS = frozenset({"stopped", "filesystem-wait", "worker-died"})
_DISRUPTIONS = frozenset({"deleted", "evicted", "preempted"})


def has_advisory(verdict: Verdict, name: str) -> bool:
    return any(advisory.name == name for advisory in verdict.advisories)


def advances(verdict: Verdict) -> bool:
    working = verdict.status is Status.RUNNING and (verdict.reason in _WORK or _survivors_work(verdict))
    return working and not has_advisory(verdict, "collective-spin")


def _survivors_work(verdict: Verdict) -> bool:
    """The reason of a vetoed death names no signal, so only the evidence tells."""
    seen = verdict.evidence
    signals = (seen.logs, seen.outputs, seen.gpu, seen.cpu, seen.network, seen.io)
    return verdict.reason == "dead-vetoed" and any(s.state is SignalState.ADVANCING for s in signals)


def is_quiet(verdict: Verdict) -> bool:
    return verdict.status in STALLS or verdict.reason in ("quiet", "no-history")


def is_disrupted(verdict: Verdict) -> bool:
    return verdict.status is Status.UNKNOWN and verdict.reason in _DISRUPTIONS


def has_fallen(verdict: Verdict) -> bool:
    return verdict.status is Status.DEAD or is_disrupted(verdict)


def is_live(verdict: Verdict) -> bool:
    return not has_fallen(verdict) and verdict.status is not Status.DONE


def cause(verdict: Verdict) -> str | None:
    """What holds up a quiet member, proven or suspected."""
    if verdict.status in STALLS:
        return verdict.reason
    # Peers can time out and crash before a third of the window has named a suspect.
    stopped = is_quiet(verdict) and "stopped" in verdict.evidence.threads
    return verdict.suspect or ("stopped" if stopped else None)


def is_at_fault(verdict: Verdict) -> bool:
    """Whether it has a cause that waiting for a peer cannot explain."""
    return cause(verdict) in _OWN_FAULTS or (
        verdict.status in STALLS and verdict.confidence is Confidence.HIGH
    )


def is_wedged(verdict: Verdict) -> bool:
    return cause(verdict) in _WEDGES
