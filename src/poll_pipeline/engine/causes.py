"""Names a stall that the signals have established. Healthy jobs show the same sockets and waits."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from poll_pipeline.engine.finding import advice
from poll_pipeline.engine.scene import Scene
from poll_pipeline.sample import Socket, Unreadable, Wait
from poll_pipeline.units import count
from poll_pipeline.verdict import Remedy, Status


@dataclass(frozen=True, slots=True)
class Cause:
    status: Status
    reason: str
    sentence: str
    remedy: Remedy
    strong: bool = False
    socket: Socket | None = None


def name_cause(scene: Scene) -> Cause:
    """The first match wins, except that a strong cause beats any weak one."""
    matches = [cause for rule in _RULES for cause in rule(scene)]
    return next((cause for cause in matches if cause.strong), matches[0])


def _stall(reason: str, sentence: str, remedy: str, *, strong: bool = False) -> Cause:
    return Cause(Status.STALLED, reason, sentence, advice(remedy), strong)


def _wedge(scene: Scene, reason: str, sentence: str, socket: Socket | None, *, strong: bool) -> Cause:
    if any(download.huggingface for download in scene.partial_downloads):
        remedy = Remedy("huggingface-transfer", 1, "Stop the job and replay it with HF_HUB_DISABLE_XET=1.")
    else:
        remedy = advice("Stop the job and replay it.")
    return Cause(Status.TRANSFER_WEDGED, reason, sentence, remedy, strong, socket)


def _stopped(scene: Scene) -> Iterator[Cause]:
    for process in scene.suspects:
        if process.state == "T":
            sentence = f"Process {process.pid} is stopped by a signal."
            yield _stall("stopped", sentence, f"Resume it with kill -CONT {process.pid}.", strong=True)


def _filesystem_wait(scene: Scene) -> Iterator[Cause]:
    for thread in scene.threads:
        waited = scene.now.clock - scene.history.clues.in_filesystem_since.get(thread.tid, scene.now.clock)
        if waited > 0:
            yield _stall(
                "filesystem-wait",
                f"Process {thread.pid} waits for a filesystem that does not answer.",
                "Check the mount and replace the pod. A replay in place does not cure a hung mount.",
                strong=waited >= scene.window / 5
                and not scene.history.io.weak_since(scene.now.clock - scene.window / 2),
            )


def _pipe_full(scene: Scene) -> Iterator[Cause]:
    if thread := scene.waiting_in(Wait.PIPE_WRITE):
        sentence = f"Process {thread.pid} is blocked on a full pipe."
        yield _stall("pipe-full", sentence, "Find out why the pipe's reader stopped reading.")


def _stdin_wait(scene: Scene) -> Iterator[Cause]:
    if thread := scene.waiting_in(Wait.STDIN):
        sentence = f"Process {thread.pid} waits for standard input, perhaps at a prompt."
        yield _stall(
            "stdin-wait", sentence, "Answer the prompt, or replay the job with prompts switched off."
        )


def _lock_wait(scene: Scene) -> Iterator[Cause]:
    if thread := scene.waiting_in(Wait.LOCK):
        holder = next((lock.holder for lock in scene.detail.lock_waits if lock.waiter == thread.pid), None)
        who = f"process {holder}" if holder else "a process that cannot be seen from here"
        sentence = f"Process {thread.pid} waits for a file lock held by {who}."
        yield _stall(
            "lock-wait", sentence, "See whether the lock's holder is working before you stop either."
        )


def _upload_stuck(scene: Scene) -> Iterator[Cause]:
    for socket in scene.outside_sockets:
        # While a connection is being made, its SYN counts as one queued byte.
        if socket.tx_queue and socket.state != "SYN_SENT" and (frozen := scene.unchanged_for(socket)) > 0:
            sentence = (
                f"An upload stopped: {socket.peer} has not taken the last {count(socket.tx_queue, 'byte')}."
            )
            yield _wedge(scene, "upload-stuck", sentence, socket, strong=frozen >= scene.window / 5)


def _close_wait_unread(scene: Scene) -> Iterator[Cause]:
    for socket in scene.outside_sockets:
        if socket.state != "CLOSE_WAIT" or not socket.rx_queue or scene.is_leftover(socket):
            continue
        if (frozen := scene.unchanged_for(socket)) > 0:
            was_downloading = bool(scene.partial_downloads) or scene.network_moved_last
            opening = "A download stopped, and " if was_downloading else "The peer "
            sentence = (
                f"{opening}{socket.peer} closed its socket with {count(socket.rx_queue, 'byte')} unread."
            )
            tied = bool(scene.partial_downloads) or (
                scene.network_moved_last and scene.owner_is_parked(socket)
            )
            yield _wedge(
                scene, "close-wait-unread", sentence, socket, strong=tied and frozen >= scene.window / 5
            )


def _peer_silent(scene: Scene) -> Iterator[Cause]:
    downloaders = {download.pid for download in scene.partial_downloads}
    for socket in sorted(scene.outside_sockets, key=lambda socket: socket.pid not in downloaders):
        if socket.state == "ESTABLISHED" and not socket.rx_queue and not scene.is_leftover(socket):
            opening = "A download stopped, and " if downloaders else "The peer "
            sentence = f"{opening}{socket.peer} keeps its connection open but sends nothing."
            yield _wedge(scene, "peer-silent", sentence, socket, strong=bool(downloaders))


def _transfer_abandoned(scene: Scene) -> Iterator[Cause]:
    no_connection = not scene.sockets and not isinstance(scene.detail.sockets, Unreadable)
    if scene.partial_downloads:
        sentence = "A partial download is held open, and nothing is fetching the rest."
        yield _wedge(scene, "transfer-abandoned", sentence, None, strong=False)
    elif scene.network_moved_last and no_connection:
        sentence = "A transfer was the last thing to move, and no connection is left."
        yield _wedge(scene, "transfer-abandoned", sentence, None, strong=False)


def _worker_died(scene: Scene) -> Iterator[Cause]:
    history = scene.history
    went_quiet = max(history.last_progress or 0.0, history.observed_since)
    for pid, died in history.clues.zombie_since.items():
        if died is not None and abs(died - went_quiet) <= scene.window / 5 and scene.suspects:
            sentence = f"Worker {pid} died at about that time, and the others wait for it."
            yield _stall(
                "worker-died", sentence, "Look for the worker's error in the log, then replay the job."
            )


def _sleeping(scene: Scene) -> Iterator[Cause]:
    if scene.lead and scene.main_wait(scene.lead.pid) is Wait.SLEEP:
        yield _stall(
            "sleeping",
            f"Process {scene.lead.pid} is in a timed sleep, as in a back-off or a polling loop.",
            "See what it waits for. If the wait is by design, declare it with quiet_until or phase_windows.",
        )


def _no_progress(scene: Scene) -> Iterator[Cause]:
    waits = Counter(thread.wait for thread in scene.threads if thread.wait is not Wait.UNKNOWN)
    listed = ", ".join(f"{number} in {wait}" for wait, number in waits.most_common(3))
    yield _stall(
        "no-progress",
        f"Nothing points at a cause. Its threads: {listed}." if waits else "Nothing points at a cause.",
        "Take a stack dump, with py-spy dump for Python, before you stop the job.",
    )


_RULES: tuple[Callable[[Scene], Iterator[Cause]], ...] = (
    _stopped,
    _filesystem_wait,
    _pipe_full,
    _stdin_wait,
    _lock_wait,
    _upload_stuck,
    _close_wait_unread,
    _peer_silent,
    _transfer_abandoned,
    _worker_died,
    _sleeping,
    _no_progress,
)
