"""The errors in a stretch of log. What is stored of one holds no text of the log."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, NamedTuple

from pydantic import Field

from poll_pipeline.verdict import FailureKind, Frame

MAX_ERROR_TEXT = 4000
_MAX_OF_A_SORT = 8


@dataclass(frozen=True, slots=True)
class ErrorText:
    """An agent's answer to its controller: the text of the error behind the pod's last failure."""

    uid: str | None
    text: str = field(repr=False)


class Origin(StrEnum):
    # It ends its process.
    UNCAUGHT = "uncaught"
    # It was printed by a handler, a thread or a library. The process may have gone on.
    CAUGHT = "caught"
    # A launcher or a shell tells how one of its processes ended.
    LAUNCHER = "launcher"


class Position(NamedTuple):
    """The last value of a counter in the lines before an error. `key` is that of its `Count`."""

    key: int
    value: int | float
    stride: int | float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class LoggedError:
    """An error is given again under its `id` when later lines add to it. It was written `age` seconds ago."""

    id: int
    age: float = 0.0
    origin: Origin
    kind: FailureKind
    # The name of its row in `logs.errors.known`.
    known: str | None = None
    type: str | None = None
    frame: Frame | None = None
    rank: int | None = None
    local_rank: int | None = None
    # How its process ended, where the log says so.
    signal: int | None = None
    exit_code: int | None = None
    # The likeliest step comes first.
    positions: tuple[Position, ...] = ()
    # For how many seconds before it the log had shown no step. A buffer may hold the steps of that time.
    lull: float = 0.0
    # It may hold secrets, so it lives only in memory: no recording or stored history has it.
    text: Annotated[str, Field(exclude=True)] = field(default="", repr=False, compare=False)

    @property
    def is_echo(self) -> bool:
        """It points at somebody else, as a closed connection to a peer or a collective's timeout does."""
        return self.kind in (FailureKind.PEER, FailureKind.HANG)


def most_telling(errors: Sequence[LoggedError]) -> list[LoggedError]:
    """The first and the last few of each sort, so that a crowd of echoes does not push out their cause."""
    sorts: dict[tuple[Origin, bool], list[int]] = defaultdict(list)
    for index, error in enumerate(errors):
        sorts[error.origin, error.is_echo].append(index)
    kept = {
        index
        for indexes in sorts.values()
        for index in (*indexes[:_MAX_OF_A_SORT], *indexes[-_MAX_OF_A_SORT:])
    }
    return [errors[index] for index in sorted(kept)]
