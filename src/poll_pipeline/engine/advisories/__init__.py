"""Warnings about one workload. They never change its status."""

from dataclasses import dataclass, field

from poll_pipeline.engine.advisories.advisor import Advisor, Signals
from poll_pipeline.engine.advisories.collective_spin import CollectiveSpin
from poll_pipeline.engine.advisories.cpu_starved import CpuStarved
from poll_pipeline.engine.advisories.gpu_idle import GpuIdle
from poll_pipeline.engine.advisories.oom_risk import OomRisk
from poll_pipeline.engine.tick import Tick
from poll_pipeline.verdict import Advisory


@dataclass(frozen=True, kw_only=True)
class Advisors:
    oom_risk: OomRisk = field(default_factory=OomRisk)
    collective_spin: CollectiveSpin = field(default_factory=CollectiveSpin)
    gpu_idle: GpuIdle = field(default_factory=GpuIdle)
    cpu_starved: CpuStarved = field(default_factory=CpuStarved)

    def observe(self, tick: Tick, signals: Signals) -> "Advisors":
        return Advisors(**{name: advisor.observe(tick, signals) for name, advisor in vars(self).items()})

    @property
    def raised(self) -> tuple[Advisory, ...]:
        advisors: list[Advisor] = list(vars(self).values())
        return tuple(advisor.advisory for advisor in advisors if advisor.advisory)
