"""What an advisory's rule must offer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from poll_pipeline.engine.signals.track import Track
from poll_pipeline.engine.tick import Tick
from poll_pipeline.verdict import Advisory, Signal

# The signals that are switched on, as this tick left them.
Signals = Mapping[Signal, Track]


@dataclass(frozen=True, kw_only=True)
class Advisor(ABC):
    """It is stored with the history, so its size is bounded and a field is only added, with a default."""

    # What it has to say after the latest tick.
    advisory: Advisory | None = None

    @abstractmethod
    def observe(self, tick: Tick, signals: Signals) -> Self: ...
