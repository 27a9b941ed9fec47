"""Judges one attempt of the job, on a thread of its own: the local source, and what only a parent knows."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from poll_pipeline.engine.finding import advice
from poll_pipeline.sample import Presence, Readings, Sample, Unreadable
from poll_pipeline.settings import Settings
from poll_pipeline.sources.cursor import Job
from poll_pipeline.sources.errand import attempt
from poll_pipeline.sources.local import LocalSource, LocalTargets
from poll_pipeline.sources.logs import combine
from poll_pipeline.supervisor.output import Relay
from poll_pipeline.supervisor.tree import Tree
from poll_pipeline.verdict import STALLS, Confidence, Exit, Signal, Status, Verdict
from poll_pipeline.watcher import Watcher

# Four windows, with the default settings.
_SAMPLES_KEPT = 240


@dataclass(slots=True)
class Launch:
    """The main process of one attempt."""

    pid: int
    start: int | None
    exit: Exit | None = None


class _Child:
    """A `Source` that adds the adopted orphans, the relayed output and the exit code to a local one."""

    def __init__(self, local: LocalSource, launch: Launch, tree: Tree, relays: Collection[Relay]) -> None:
        self._local, self._launch, self._tree, self._relays = local, launch, tree, relays
        self.key, self.cursor, self.settings = "", local.cursor, local.settings
        self.failed_sample, self.is_over, self.close = local.failed_sample, local.is_over, local.close

    def sample(self, detail_due: float, patience: float) -> Sample:
        members = attempt(self._tree.members)
        if isinstance(members, Unreadable):
            return self.failed_sample(members)
        job = self.cursor.job or Job(self._launch.pid, self._launch.start)
        self.cursor.job = replace(job, members={process.pid: process.starttime for process in members})
        sample = self._local.sample(detail_due, patience)
        if not isinstance(readings := sample.readings, Readings):
            return sample
        if Signal.LOGS not in self.settings.signals_off:
            relayed = [relay.take_logs(self.settings) for relay in self._relays]
            readings = replace(readings, logs=combine([readings.logs, *relayed]))
        if readings.presence is Presence.GONE:
            readings = replace(readings, main_exit=self._launch.exit or readings.main_exit)
        return replace(sample, readings=readings)


class _OnlyChild:
    def __init__(self, launch: Launch, tree: Tree, relays: Collection[Relay], settings: Settings) -> None:
        self._local = LocalTargets([launch.pid], settings)
        self._launch, self._tree, self._relays = launch, tree, relays
        self.outcome, self.close = self._local.outcome, self._local.close

    def arrivals(self) -> Sequence[_Child]:
        return [_Child(local, self._launch, self._tree, self._relays) for local in self._local.arrivals()]


class Watch:
    """Calls `wake` whenever it has a new `verdict` or `fault`. After a fault it starts afresh."""

    def __init__(
        self,
        launch: Launch,
        tree: Tree,
        relays: Collection[Relay],
        settings: Settings,
        wake: Callable[[], None],
    ) -> None:
        self.verdict: Verdict | None = None
        self.fault: str | None = None
        self.samples: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._launch, self._tree, self._relays, self._settings = launch, tree, relays, settings
        self._wake = wake
        self._closed = threading.Event()
        try:
            threading.Thread(target=self._keep_watching, daemon=True).start()
        except RuntimeError:
            self.fault = "no thread could be started"

    def close(self) -> None:
        self._closed.set()

    def _keep_watching(self) -> None:
        while not self._closed.is_set():
            try:
                return self._watch()
            except Exception as error:
                # Only its kind is told, since its text could quote the job.
                self.verdict, self.fault = None, type(error).__name__
                self._wake()
                self._closed.wait(self._settings.interval)
        return None

    def _watch(self) -> None:
        targets = _OnlyChild(self._launch, self._tree, self._relays, self._settings)
        with Watcher(targets, self._settings) as watcher:
            while watcher.outcome is None:
                for judged in watcher.tick():
                    self.samples.append(judged.sample)
                    self.verdict = self._blaming_our_reader(judged.verdict)
                    self._wake()
                if self._closed.wait(self._settings.interval):
                    return

    def _blaming_our_reader(self, verdict: Verdict) -> Verdict:
        """A download that is blocked on printing its progress shows the same sockets as a wedged one."""
        window = self._settings.stall_after
        if verdict.status not in STALLS or not any(relay.held_up_within(window) for relay in self._relays):
            return verdict
        return replace(
            verdict,
            status=Status.STALLED,
            reason="pipe-full",
            confidence=Confidence.LOW,
            summary="It makes no progress, and the reader of its output has been holding that up.",
            remedy=advice("Find out why the pipe's reader stopped reading."),
        )
