"""Every real-process case: how to start it, whether it is hung, and the verdict that it must get."""

from dataclasses import dataclass

STALLS = ("stalled", "transfer-wedged")


@dataclass(frozen=True)
class Expect:
    """A verdict's fields. None allows any value."""

    status: str | None = None
    reason: str | None = None
    confidence: str | None = None

    def matches(self, verdict):
        return all(wanted in (None, verdict[field]) for field, wanted in vars(self).items())


@dataclass(frozen=True)
class Case:
    id: str
    workload: str  # a file of tests/workloads, and a name in it
    hung: bool  # the truth, whatever a watcher can see
    from_start: Expect
    from_steady: Expect
    windows: int = 1  # how many may pass between the last progress and a stall
    outside: str | None = None  # a second program, in the same directory but not part of the workload
    modules: tuple[str, ...] = ()  # needed beyond the standard library

    @property
    def needs_fuse(self):
        return (self.outside or "").startswith("fuse.py")

    @property
    def must_stall(self):
        return self.from_start.status in STALLS


def case(workload, from_start, from_steady=None, *, hung, id=None, **details):
    return Case(id or workload.split()[1], workload, hung, from_start, from_steady or from_start, **details)


def hung(workload, *verdicts, **details):
    return case(workload, *verdicts, hung=True, **details)


def healthy(workload, *verdicts, **details):
    return case(workload, *verdicts, hung=False, **details)


def wedged(reason, confidence=None):
    return Expect("transfer-wedged", reason, confidence)


def stalled(reason=None, confidence=None):
    return Expect("stalled", reason, confidence)


# A watcher that never saw the download move can't tell the socket from a pool's leftover.
FOUNDING = wedged("close-wait-unread", "high"), wedged("close-wait-unread", "low")
TRANSFERRING = Expect("running", "transferring")
CPU_BOUND = Expect("running", "cpu-bound")
RUNNING = Expect("running")
# A healthy wait that outlasts the window may be reported, but never with high confidence.
ANY = Expect()
TORCH = ("torch",)

# The cases of a batch run at the same time. They are dealt so that a batch fits on two cores.
BATCHES = {
    "transfers": (
        hung("wedges.py wedged-tls", *FOUNDING, id="wedged-tls-#2621"),
        hung("wedges.py wedged-tls12", *FOUNDING),
        hung("wedges.py wedged-plain", *FOUNDING),
        hung("wedges.py wedged-payload", *FOUNDING),
        hung("wedges.py wedged-under-launcher", *FOUNDING),
        hung("wedges.py wedged-after-warning", *FOUNDING),
        hung("wedges.py wedged-with-progress-bar", wedged("close-wait-unread"), windows=2),
        hung("wedges.py wedged-with-heartbeat", wedged("close-wait-unread"), windows=2),
        hung("wedges.py silent-server", wedged("peer-silent", "low")),
        hung("wedges.py silent-server-partial-file", wedged("peer-silent", "high")),
        hung("wedges.py stuck-upload", wedged("upload-stuck", "high"), id="stuck-upload-#931"),
        healthy("transfers.py slow-download-plain", TRANSFERRING),
        healthy("transfers.py slow-download-tls", TRANSFERRING),
        healthy("transfers.py slow-download-plain-to-disk", TRANSFERRING),
        healthy("transfers.py slow-download-tls-to-disk", TRANSFERRING),
        healthy("transfers.py slow-upload", TRANSFERRING),
        healthy("transfers.py slow-reply", ANY),
        healthy("transfers.py paused-stream", ANY),
        healthy("transfers.py short-backoffs", RUNNING),
        healthy("transfers.py pooled-then-compute", CPU_BOUND),
        healthy("transfers.py pooled-then-backoff", stalled("sleeping", "low")),
        # The steady state of these two is their work: once deadlocked, they look like the founding incident.
        hung("transfers.py pooled-then-deadlock", stalled()),
        hung("transfers.py training-then-deadlock", stalled()),
    ),
    "libraries": (
        hung("libraries.py silent-requests", wedged("peer-silent", "low"), modules=("requests",)),
        hung("libraries.py silent-aiohttp", wedged("peer-silent", "low"), modules=("aiohttp",)),
        hung("libraries.py silent-boto3", wedged("peer-silent", "low"), modules=("boto3",)),
        hung("libraries.py silent-huggingface", wedged("peer-silent", "high"), modules=("huggingface_hub",)),
        hung(
            "libraries.py filelock-polling",
            stalled("sleeping", "low"),
            outside="waits.py idle-lock-holder",
            modules=("filelock",),
        ),
        hung("ranks.py gloo-rank-asleep", stalled(), modules=TORCH),
        hung("ranks.py gloo-rank-stopped", stalled("stopped", "high"), modules=TORCH),
        hung("ranks.py gloo-rank-dead", stalled(), modules=TORCH),
        healthy("ranks.py gloo-rank-computing", CPU_BOUND, modules=TORCH),
        hung("ranks.py dataloader-inherited-lock", stalled(), modules=TORCH),
        healthy("computing.py reaped-children", CPU_BOUND),
        healthy("computing.py orphaned-children", CPU_BOUND),
        healthy("computing.py ignored-children", CPU_BOUND),
    ),
    "waits": (
        hung("waits.py flock-wait", stalled("lock-wait", "low"), outside="waits.py idle-lock-holder"),
        healthy("waits.py flock-wait", ANY, id="lock-holder-working", outside="waits.py working-lock-holder"),
        hung("waits.py full-pipe", stalled("pipe-full", "low")),
        healthy("waits.py resting-pipe-reader", ANY),
        hung("waits.py stdin-prompt", stalled("stdin-wait", "low")),
        hung("waits.py fuse-hung-read", stalled("filesystem-wait", "high"), outside="fuse.py hung-reads"),
        hung(
            "waits.py fuse-hung-read",
            stalled("filesystem-wait", "high"),
            id="fuse-hung-cached-read",
            outside="fuse.py hung-cached-reads",
        ),
        healthy("waits.py fuse-slow-reads", Expect("running", "io-bound"), outside="fuse.py slow-reads"),
        healthy(
            "waits.py fuse-slow-mapping", Expect("running", "io-bound"), outside="fuse.py slow-cached-reads"
        ),
        healthy("computing.py bursts", RUNNING),
        healthy("computing.py main-thread-exited", CPU_BOUND),
        healthy("computing.py starved", CPU_BOUND, outside="computing.py core-hog"),
        hung("computing.py spin-loop", CPU_BOUND),  # a stated limit: no counter tells it from compute
    ),
}

CASES = tuple(case for batch in BATCHES.values() for case in batch)
