"""What the page is drawn from."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, Protocol, Self

from poll_pipeline.bill.record import GpuBill
from poll_pipeline.gangs import GangVerdict
from poll_pipeline.model.incident import Incident
from poll_pipeline.model.series import Series
from poll_pipeline.verdict import Verdict


class JobPod(NamedTuple):
    verdict: Verdict
    # Its gang's name, or its owner's, like `Job/train`.
    job: str
    # Those that it holds now.
    gpus: int = 0
    rank: str | None = None
    # The verdict on its gang, once that is judged.
    gang: GangVerdict | None = None
    # It failed, and its Job has started another in its place.
    replaced: bool = False
    # The Lease of its agent, if that is why it has no verdict.
    lost: str | None = None
    unreachable: str | None = None

    @property
    def namespace(self) -> str:
        return self.verdict.workload.namespace or ""

    @property
    def name(self) -> str:
        return self.verdict.workload.pod or ""


class IncidentListing(NamedTuple):
    # Newest first. They may lack their evidence.
    incidents: Sequence[Incident] = ()
    # Why they are missing or out of date, as a sentence.
    problem: str | None = None
    bills: Sequence[GpuBill] = ()

    @property
    def namespaces(self) -> set[str]:
        return {one.namespace for one in self.incidents} | {bill.namespace for bill in self.bills}

    def only(self, namespaces: Container[str]) -> Self:
        return self._replace(
            incidents=[one for one in self.incidents if one.namespace in namespaces],
            bills=[bill for bill in self.bills if bill.namespace in namespaces],
        )


class FleetSource(Protocol):
    """Any thread may call it. It does not check access."""

    def pods(self) -> Iterable[JobPod]: ...

    def warning(self) -> str | None:
        """Why `pods` may be incomplete or out of date, as a sentence."""

    def series(self, pod: JobPod) -> Series | None: ...

    def incidents(self) -> IncidentListing: ...

    def incident(self, namespace: str, name: str) -> Incident | None:
        """With its evidence."""
