"""A message that an agent owes to one of its listeners."""

from dataclasses import dataclass

from poll_pipeline.util.digests import digest
from poll_pipeline.verdict import Verdict


@dataclass(frozen=True, slots=True)
class News:
    """A message for one sink. Those with the same subject arrive in order."""

    sink: str
    subject: str
    delivery_id: str
    verdict: Verdict
    # The name of the advisory that is the news, if it is not the status.
    advisory: str | None = None
    # The `gang_key` of its gang, while the message is held for the controller.
    gang: str | None = None

    @property
    def key(self) -> str:
        return digest(self.sink, self.subject, self.delivery_id)
