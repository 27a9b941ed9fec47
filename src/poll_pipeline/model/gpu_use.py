"""How a job's processes stand to its GPUs."""

from dataclasses import dataclass, field

# Ranks connect to each other on ports that the kernel picks. Trackers and stores listen on lower ones.
LOWEST_PEER_PORT = 10_000


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuUse:
    """Stored with the history, so a field is only ever added, with a default."""

    # How many GPUs hold a kernel that does no work, and how many hold none.
    resident: int = 0
    idle: int = 0
    # Some GPU may be at work unseen.
    blind: bool = False
    # By PID, where that is known: the numbers of its GPUs, and whether each is resident.
    held: dict[int, dict[int, bool]] = field(default_factory=dict)
    # The threads that have not left their call while their GPU did no work, and their processes.
    waiting: dict[int, int] = field(default_factory=dict)
    in_gang: bool = False
    # The numbers of all its GPUs, and of those that are not resident.
    numbers: tuple[int, ...] = ()
    idle_numbers: tuple[int, ...] = ()

    def gpu_of(self, pid: int) -> int | None:
        """A rank often has a stray context on the first GPU beside its own."""
        own = list(self.held.get(pid, self.numbers if len(self.numbers) == 1 else ()))
        if len(own) > 1:
            own = [n for n in own if not any(n in gpus for other, gpus in self.held.items() if other != pid)]
        return own[0] if len(own) == 1 else None


NO_GPUS = GpuUse()
