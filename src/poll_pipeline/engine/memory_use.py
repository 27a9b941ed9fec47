"""What is needed to tell of an OOM kill, once the cgroup that knew it has gone."""

from dataclasses import dataclass

from poll_pipeline.model.sample import Memory, Readings


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """Sizes are in bytes. `peak` is the largest working set that a tick has seen."""

    peak: int | None = None
    limit: int | None = None
    largest_process: str | None = None
    # The cgroup's count of OOM kills, and when it last rose, on the watcher's wall clock.
    kills: int | None = None
    killed_at: float | None = None

    def observe(self, readings: Readings, time: float) -> "MemoryUse":
        if (resources := readings.resources) is None:
            return self
        peak, limit, largest = self.peak, self.limit, self.largest_process
        if isinstance(memory := resources.memory, Memory):
            peak, limit = max(peak or 0, memory.working_set), memory.limit
            # After a kill the largest process is one of the survivors.
            if memory.working_set >= peak / 2 and (resources.oom_kills or 0) <= (self.kills or 0):
                largest = resources.largest_process or largest
        kills = self.kills if resources.oom_kills is None else resources.oom_kills
        rose = self.kills is not None and kills is not None and kills > self.kills
        return MemoryUse(peak, limit, largest, kills, time if rose else self.killed_at)
