"""Where verdicts go: one small file for each."""

from typing import Protocol

from poll_pipeline.verdict import Verdict


class Sink(Protocol):
    def __call__(self, verdict: Verdict, /) -> None: ...
