"""Which of a workload's signals can be read, why not, and what would mend it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from poll_pipeline.durations import describe_duration
from poll_pipeline.probes.file_stat import FileInfo
from poll_pipeline.sample import Detail, Presence, Readings, Role, Unreadable, Wait
from poll_pipeline.settings import Settings
from poll_pipeline.sources.errand import Errand, attempt
from poll_pipeline.sources.habits import Habits, observe_habits
from poll_pipeline.sources.machine import Machine
from poll_pipeline.units import count
from poll_pipeline.verdict import Signal, SignalState
from poll_pipeline.watcher import Judgement


@dataclass(frozen=True, slots=True)
class Note:
    """`hint`: the signal can be read, but shows less than it could."""

    signal: str
    state: Literal["ok", "hint", "blind", "off"]
    finding: str
    mend: str = ""


def diagnose(judgement: Judgement) -> list[Note]:
    readings, verdict = judgement.sample.readings, judgement.verdict
    if isinstance(readings, Unreadable):
        return [Note("all", "blind", readings.why, readings.mend)]
    if readings is None:
        return [
            Note(
                "all", "blind", re.sub(r"^It ", "it ", verdict.summary).rstrip("."), "try again while it runs"
            )
        ]

    blind = {entry.signal: entry for entry in verdict.evidence.blind}
    off = {signal.value for signal in judgement.settings.signals_off}
    notes = []
    for signal, finding in _findings(judgement, readings).items():
        if signal in off:
            notes.append(Note(signal, "off", "it is in signals_off"))
        elif signal in blind:
            notes.append(Note(signal, "blind", blind[signal].why, blind[signal].mend))
        else:
            notes.append(Note(signal, "ok", finding))
    return notes + [hint for hint in _hints(judgement, readings) if hint.signal not in off]


def _findings(judgement: Judgement, readings: Readings) -> dict[str, str]:
    evidence, detail = judgement.verdict.evidence, readings.detail or Detail()
    logs, outputs = evidence.logs.age_seconds, evidence.outputs.age_seconds
    processes = sum(process.role is not Role.IGNORED for process in readings.processes)
    no_outputs = "no file yet" if judgement.settings.output_globs else "none watched"
    if not readings.network.shared:
        network = "by the counters of its own interfaces"
    elif isinstance(readings.network.sockets, Unreadable):
        network = "by shared interfaces, which are quiet now"
    else:
        network = "by the counters of its own sockets"
    return {
        Signal.LOGS: "no line yet" if logs is None else f"the last new line is {describe_duration(logs)} old",
        Signal.OUTPUTS: no_outputs if outputs is None else f"the newest is {describe_duration(outputs)} old",
        Signal.GPU: count(len(evidence.gpu.utilization), "GPU"),
        Signal.CPU: f"{processes} of {len(readings.processes)} processes count",
        Signal.NETWORK: network,
        Signal.IO: "by each process's reads and writes",
        "sockets": ""
        if isinstance(detail.sockets, Unreadable)
        else count(len(detail.sockets), "TCP connection"),
        "threads": count(len(detail.threads), "thread"),
    }


def _hints(judgement: Judgement, readings: Readings) -> Iterator[Note]:
    settings, evidence = judgement.settings, judgement.verdict.evidence
    if readings.presence is Presence.NO_JOB:
        yield Note(
            "cpu",
            "hint",
            "the pid file or pattern names no process",
            "start the job, or check pid_file or match",
        )
        return
    collector = getattr(judgement.source, "collector", None)
    habits = attempt(lambda: observe_habits(collector.machine.proc, readings)) if collector else None
    if isinstance(habits, Habits):
        if habits.buffers_stdout:
            yield Note(
                "logs", "hint", "Python holds its output back until it has 8 KiB", "set PYTHONUNBUFFERED=1"
            )
        if habits.logs_to_file and readings.main is None and not settings.log_globs:
            yield Note(
                "logs",
                "hint",
                "a process logs to a file that is not watched",
                "add --log, --pid-file or --match",
            )
        if habits.writes_to_container_log and _output_is_held_back(judgement):
            yield Note(
                "logs",
                "hint",
                "it writes, but nothing reaches the log: the runtime holds a \\r progress bar back until 16 KiB",
                "print a line now and then, or send the bar to a file and add --log",
            )
    readable = evidence.logs.state not in (SignalState.UNKNOWN, SignalState.OFF)
    if collector and readable and _log_globs_match_nothing(collector.machine, settings):
        yield Note("logs", "hint", "no file matches log_globs yet", "check --log")
    elif readable and evidence.logs.age_seconds is None:
        yield Note(
            "logs",
            "hint",
            "its age is unknown: the log is empty, was just rotated, or is elsewhere",
            "name its files with --log, in a glob that matches the rotated ones too",
        )
    if (
        settings.output_globs
        and evidence.outputs.age_seconds is None
        and evidence.outputs.state is SignalState.FLAT
    ):
        yield Note("outputs", "hint", "no file matches yet", "check output_globs")
    if readings.network.shared and isinstance(problem := readings.network.sockets, Unreadable):
        yield Note("network", "hint", problem.why, problem.mend)
    if any(t.wait is Wait.FUTEX and t.switches is not None for t in (readings.detail or Detail()).threads):
        yield Note(
            "threads",
            "hint",
            "system calls cannot be read, so a parked thread is told by its context switches",
            "none is needed; SYS_PTRACE would allow it",
        )


def _log_globs_match_nothing(machine: Machine, settings: Settings) -> bool:
    if not settings.log_globs:
        return False
    search: Errand[list[FileInfo]] = Errand("the log files", "")
    search.start(lambda: machine.files("logs").find(settings.log_globs, (), "doctor"))
    return search.collect(settings.probe_timeout, settings.probe_timeout) == []


def _output_is_held_back(judgement: Judgement) -> bool:
    io = judgement.history.io
    writes = io.flow.rates is not None and io.flow.rates[1] > 0
    return (
        writes and io.state is not SignalState.ADVANCING and judgement.history.logs.state is SignalState.FLAT
    )
