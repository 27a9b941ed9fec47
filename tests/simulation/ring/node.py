"""One rank: its hidden state, and the samples that probes would take of it."""

from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from poll_pipeline.model.sample import (
    TICKS_PER_SECOND,
    Detail,
    Lifecycle,
    Logs,
    Membership,
    Memory,
    Network,
    PartialDownload,
    Process,
    Readings,
    Resources,
    RunQueueWait,
    Sample,
    Socket,
    Thread,
    Traffic,
    Wait,
)
from poll_pipeline.verdict import Exit, Workload

SIZE = 8
_PID = 7
_MEMORY_LIMIT = 64 << 30
_BYTES_PER_SECOND = 5e7
_EPOCH = 1_800_000_000
_WARM_UP_FROM, _WARM_UP_STEPS = 0.6, 8

# How a gloo rank looks to the probes. A test holds these to a recording of a real job.
# The cores of a rank that waits in a collective.
WAITING_CORES = 0.003
# The share of a working rank's CPU that goes on the collective, and so does not grow when the rank is slow.
COLLECTIVE_SHARE = 0.15
# The standard deviation of a rank's CPU rate about its peers', as a share of it. This one is a guess.
CPU_JITTER = 0.08
# The main thread comes first.
WAITING_THREADS = (Wait.FUTEX, Wait.POLL, Wait.FUTEX, Wait.FUTEX)


class Hang(Enum):
    STOPPED = auto()
    MOUNT = auto()
    DOWNLOAD = auto()


_MAIN_WAITS = {Hang.STOPPED: Wait.STOPPED, Hang.MOUNT: Wait.FILESYSTEM, Hang.DOWNLOAD: Wait.SOCKET}


def _address(rank: int) -> str:
    return f"10.0.{rank}.2"


@dataclass
class Node:
    rank: int
    random: Random
    # As a share of the limit.
    memory: float = 0.3
    # As a share of full speed.
    speed: float = 1.0
    # It is slow for want of a core. Otherwise a slow rank works longer on each step.
    starved: bool = False
    hang: Hang | None = None
    exit: Exit | None = None

    def __post_init__(self) -> None:
        self._uptime = self.random.uniform(1e4, 1e6)
        self._wall_offset = _EPOCH - self._uptime + self.random.uniform(-3600, 3600)
        self._restarts, self._cold_steps = 0, 0
        self._last_exit: Exit | None = None
        self._cpu = self._waited = self._bytes = 0.0

    @property
    def pod(self) -> str:
        return f"rank-{self.rank}"

    @property
    def pace(self) -> float:
        """The speed to which it holds the whole ring."""
        if self.hang or self.exit:
            return 0.0
        return self.speed * (1 - (1 - _WARM_UP_FROM) * self._cold_steps / _WARM_UP_STEPS)

    def restart(self, *, cold: bool) -> None:
        self._last_exit, self.exit = self.exit, None
        self._restarts += 1
        self._cold_steps = _WARM_UP_STEPS if cold else 0
        self._cpu = self._waited = 0.0

    def advance(self, seconds: float, ring_pace: float) -> None:
        self._uptime += seconds
        self._bytes += _BYTES_PER_SECOND * ring_pace * seconds
        if self.pace:
            own = ring_pace / self.pace
            work = ring_pace if self.starved else own + COLLECTIVE_SHARE * (ring_pace - own)
            jitter = max(0.0, self.random.gauss(1, CPU_JITTER))
            self._cpu += (work * jitter + WAITING_CORES) * seconds
            self._waited += ((own - ring_pace if self.starved else 0) + 0.02 * work * jitter) * seconds
        if ring_pace:
            self._cold_steps = max(0, self._cold_steps - 1)

    def sample(self, ring_pace: float, detail_due: float) -> Sample:
        return Sample(
            time=self._wall_offset + self._uptime,
            workload=Workload("ring", self.pod, "main", self.pod, f"container-{self._restarts}"),
            lifecycle=Lifecycle(exit=self.exit, last_exit=self._last_exit, restarts=self._restarts),
            readings=None if self.exit else self._readings(ring_pace, detail_due),
            gang_addresses=tuple(map(_address, self._peers)),
            membership=Membership("ring", str(self.rank), (_address(self.rank),)),
        )

    @property
    def _peers(self) -> list[int]:
        return [rank for rank in range(SIZE) if rank != self.rank]

    def _readings(self, ring_pace: float, detail_due: float) -> Readings:
        state = "T" if self.hang is Hang.STOPPED else "S"
        share = min(1.0, self.memory + self.random.uniform(-0.02, 0.02))
        return Readings(
            clock=self._uptime,
            processes=(
                Process(_PID, 1, state=state, cpu=int(self._cpu * TICKS_PER_SECOND), read=0, written=0),
            ),
            network=Network(Traffic(int(self._bytes), int(self._bytes)), ()),
            # As in most jobs, only the first rank logs.
            logs=Logs((int(self._uptime),) if ring_pace and self.rank == 0 else ()),
            gpus=(),
            detail=self._detail() if self._uptime >= detail_due else None,
            resources=Resources(
                Memory(int(share * _MEMORY_LIMIT), _MEMORY_LIMIT), 0.0, (RunQueueWait(_PID, self._waited),)
            ),
        )

    def _detail(self) -> Detail:
        main, *others = WAITING_THREADS
        waits = [_MAIN_WAITS[self.hang] if self.hang else main, *others]
        # Of each pair, one end accepted the connection.
        sockets = [
            Socket(peer, _PID, _address(peer), 40_000, "ESTABLISHED", inside=peer > self.rank)
            for peer in self._peers
        ]
        downloading = self.hang is Hang.DOWNLOAD
        if downloading:
            sockets.append(Socket(SIZE, _PID, "203.0.113.7", 443, "ESTABLISHED"))
        return Detail(
            threads=tuple(Thread(_PID, _PID + index, wait) for index, wait in enumerate(waits)),
            sockets=tuple(sockets),
            partial_downloads=(PartialDownload(_PID, huggingface=False),) if downloading else (),
        )
