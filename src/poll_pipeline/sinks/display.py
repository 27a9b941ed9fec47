"""Picks how a command shows its verdicts: JSON lines, a live view on a terminal, or plain lines in a pipe."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from poll_pipeline.settings import Settings
from poll_pipeline.sinks.lines import print_json, print_plain
from poll_pipeline.verdict import Verdict


class Show(Protocol):
    def __call__(
        self, key: int, verdict: Verdict, settings: Settings, *, name: str | None = None, ended: bool = False
    ) -> None: ...


@contextmanager
def display(*, as_json: bool) -> Iterator[Show]:
    def print_line(
        key: int, verdict: Verdict, settings: Settings, *, name: str | None = None, ended: bool = False
    ) -> None:
        if as_json:
            print_json(verdict)
        else:
            print_plain(verdict, name)

    if as_json or not sys.stdout.isatty():
        yield print_line
        return

    from rich.live import Live

    from poll_pipeline.sinks.terminal import Board

    board = Board()
    with Live(board, refresh_per_second=2, vertical_overflow="crop"):
        yield board.update
