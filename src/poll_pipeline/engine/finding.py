"""What a rule concludes, before the evidence is put around it."""

from dataclasses import dataclass

from poll_pipeline.sample import Socket
from poll_pipeline.verdict import Advisory, Confidence, Remedy, Status


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    reason: str
    confidence: Confidence
    summary: str
    suspect: str | None = None
    vetoes: tuple[str, ...] = ()
    blamed_socket: Socket | None = None
    advisories: tuple[Advisory, ...] = ()
    remedy: Remedy | None = None


def advice(text: str) -> Remedy:
    return Remedy(ladder=None, rung=None, text=text)
