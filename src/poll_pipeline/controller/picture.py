"""The fleet at one moment. It never changes, so any thread may read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poll_pipeline.controller.pods import SeenPod
from poll_pipeline.controller.view import GangKey, Member
from poll_pipeline.fleet import GangVerdict
from poll_pipeline.verdict import Verdict

PodName = tuple[str, str]


class Entry(NamedTuple):
    pod: SeenPod
    # What is served.
    verdict: Verdict
    # What duties are given, which may be an annotation's bare claim.
    claim: Verdict
    confirmed: bool
    gang: GangKey | None
    # The gang's verdict stands in for this pod's own.
    spoken_for: bool
    # An agent's answer is awaited that may change this.
    pending: bool
    gone: bool
    # The Lease of its agent, if that is why the pod has no verdict.
    lost: str | None
    unreachable: str | None


@dataclass(frozen=True, slots=True)
class Picture:
    entries: Mapping[PodName, Entry] = field(default_factory=dict)
    gangs: Sequence[GangVerdict] = ()
    synced: bool = False

    def members(self) -> tuple[Member, ...]:
        present = (entry for entry in self.entries.values() if not entry.gone)
        return tuple(Member(entry.pod, entry.claim, entry.confirmed, entry.gang) for entry in present)
