"""Asks nvidia-smi, which can block and ignore SIGKILL, and picks out a workload's GPUs from its answer."""

import shlex
import threading
from collections.abc import Collection

from poll_pipeline.probes import ProbeError
from poll_pipeline.probes.nvidia_smi import GPUS_QUERY, PROCESSES_QUERY, parse_gpu_processes, parse_gpus
from poll_pipeline.sample import Unreadable
from poll_pipeline.sources.errand import Errand
from poll_pipeline.sources.machine import GpuReport, Listing, ReadError
from poll_pipeline.sources.shell import Shell

_PURPOSE = "nvidia-smi"
_MEND = "check the GPU driver, or set signals_off to gpu"


class NvidiaSmi:
    """Workloads that share a listing share one answer, so only one nvidia-smi is ever in flight."""

    def __init__(
        self,
        shell: Shell,
        timeout: float,
        *,
        installed: bool,
        expected: bool,
        with_pids: bool,
    ) -> None:
        """`expected`: a GPU is known to be there, so a failure is blindness and not the lack of a GPU."""
        self._shell = shell
        self._timeout = timeout
        self._installed = installed
        self._expected = expected
        self._with_pids = with_pids
        self._errand: Errand[GpuReport] = Errand("nvidia-smi", _MEND)
        self._lock = threading.Lock()
        self._latest: tuple[Listing, GpuReport | Unreadable | None] | None = None

    def report(self, listing: Listing, patience: float) -> GpuReport | Unreadable | None:
        if not self._installed:
            missing = Unreadable(
                "it has a GPU, but no nvidia-smi", "mount nvidia-smi, or set signals_off to gpu"
            )
            return missing if self._expected else GpuReport()
        with self._lock:
            if self._latest is None or self._latest[0] is not listing:
                self._errand.start(
                    self._query, stuck_elsewhere=listing.has_stuck_probe(_PURPOSE, self._timeout)
                )
                self._latest = (listing, self._errand.collect(patience, self._timeout))
            return self._latest[1]

    def _query(self) -> GpuReport:
        queries = (GPUS_QUERY, PROCESSES_QUERY) if self._with_pids else (GPUS_QUERY,)
        gpus, *processes = self._shell.text(*map(shlex.join, queries), purpose=_PURPOSE)
        try:
            return GpuReport(parse_gpus(gpus), parse_gpu_processes(processes[0]) if processes else None)
        except ProbeError as error:
            # CUDA images ship nvidia-smi, and run on nodes that have no GPU too.
            if not self._expected and any(sign in gpus for sign in ("No devices", "couldn't", "not found")):
                return GpuReport()
            raise ReadError(str(error), _MEND) from None


def own_gpus(
    report: GpuReport, members: Collection[int], listing: Listing, held_before: frozenset[str]
) -> frozenset[str]:
    """A GPU is another's only if all its processes are known to be. In doubt, it may veto a stall or a death."""
    if report.pids is None:
        return frozenset(report.gpus)
    held = {uuid for uuid, pids in report.pids.items() if not pids.isdisjoint(members)}
    if held:
        return frozenset(held & report.gpus.keys())
    unexplained = {
        uuid
        for uuid, gpu in report.gpus.items()
        if (gpu.utilization != 0 and uuid not in report.pids)
        or not all(pid in listing.processes for pid in report.pids.get(uuid, ()))
    }
    return frozenset(unexplained | (held_before & report.gpus.keys()))
