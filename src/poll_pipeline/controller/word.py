"""The controller's annotation on a gang's member, reduced to what decides whether to write it again."""

from datetime import datetime
from typing import NamedTuple, Self

from poll_pipeline.agent.changes import gist
from poll_pipeline.kube.leases import LeaseName
from poll_pipeline.published import Publication
from poll_pipeline.verdict import ENDINGS, Status


class Word(NamedTuple):
    lease: LeaseName
    gist: tuple[object, ...]
    time: datetime
    final: bool

    @classmethod
    def of(cls, publication: Publication) -> Self:
        verdict, gang = publication.verdict, publication.verdict.gang
        # Until a gang fails, its summary counts those who wait, and so changes from tick to tick.
        summary = gang.summary if gang and gang.status not in (Status.RUNNING, Status.UNKNOWN) else None
        place = (gang.name, gang.role, gang.culprit, gang.status, summary) if gang else ()
        return cls(publication.agent, (*gist(verdict), *place), verdict.time, verdict.status in ENDINGS)

    def says_the_same(self, other: "Word | None") -> bool:
        return other is not None and (self.lease, self.gist) == (other.lease, other.gist)
