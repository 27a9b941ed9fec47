"""The rules. Pure: no clock and no I/O, so the same samples always give the same verdicts."""

from poll_pipeline.engine.history import History
from poll_pipeline.engine.step import judge

__all__ = ["History", "judge"]
