"""What `explain` found, merged across workloads, as text or JSON."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from enum import StrEnum

from rich.console import Console, RenderableType
from rich.text import Text

from poll_pipeline.model.stacks import MAX_FRAMES, Explanation, describe_stacks, merge_stacks
from poll_pipeline.terminal.stacks import render_stacks
from poll_pipeline.util.formatting import count, describe_duration, printable
from poll_pipeline.verdict import Stack

_NAMES_SHOWN = 3
# In a pipe each sentence and frame stays on one line, for grep.
_PIPE_WIDTH = 1000


class Way(StrEnum):
    LOCAL = "local"
    AGENT = "agent"
    EXEC = "exec"
    EPHEMERAL = "ephemeral-container"
    ANNOTATION = "annotation"
    SIDECAR_LOG = "sidecar-log"


@dataclass(frozen=True, slots=True)
class Account:
    """One workload's explanation, and how its stacks were come by. `published` dates those of an earlier verdict."""

    explanation: Explanation
    way: Way | None
    published: datetime | None = None


def report_json(accounts: Sequence[Account]) -> str:
    stacks = _merged([account for account in accounts if not account.published], _pod_names(accounts))
    workloads = [
        asdict(account.explanation)
        | {"via": account.way, "published": account.published and account.published.isoformat()}
        for account in accounts
    ]
    merged = {"summary": describe_stacks(stacks), "stacks": [asdict(stack) for stack in stacks]}
    return json.dumps({"schema": 1, **merged, "workloads": workloads})


def print_report(accounts: Sequence[Account]) -> None:
    console = Console()
    console.width = console.width if console.is_terminal else _PIPE_WIDTH
    for number, paragraph in enumerate((*_stacks(accounts), *_problems(accounts))):
        if number:
            console.print()
        console.print(paragraph)


def _stacks(accounts: Sequence[Account]) -> Iterator[RenderableType]:
    names = _pod_names(accounts)
    workloads = [account.explanation.workload for account in accounts]
    nodes = {names[workload.name]: workload.node for workload in workloads if workload.pod}
    shown = [account for account in accounts if account.explanation.stacks]
    # What was published some time ago is never mixed with what is so now.
    for group in ([a for a in shown if not a.published], [a for a in shown if a.published]):
        if group:
            yield Text(printable(f"{_subject(group)}, {_when(group)}"), "bold")
            yield from (render_stacks([stack], MAX_FRAMES, nodes) for stack in _merged(group, names))


def _when(accounts: Sequence[Account]) -> str:
    times = [account.published.timestamp() for account in accounts if account.published]
    if not times:
        return "now"
    age = describe_duration(max(0.0, time.time() - min(times)))
    return f"as last published, {'up to ' if len(times) > 1 else ''}{age} ago"


def _problems(accounts: Sequence[Account]) -> Iterator[Text]:
    alike: dict[tuple[str, str | None], list[Account]] = {}
    for account in accounts:
        found = account.explanation
        if found.problem or not found.stacks:
            alike.setdefault((found.problem or "it has no process to look into", found.fix), []).append(
                account
            )
    for (problem, fix), group in alike.items():
        lines = [Text(printable(f"{_subject(group)}: {problem.rstrip('.')}."), "magenta")]
        if fix:
            lines.append(Text(printable(f"To look inside, {fix.rstrip('.')}."), "bold"))
        yield Text("\n").join(lines)


def _subject(accounts: Sequence[Account]) -> str:
    workloads = [account.explanation.workload for account in accounts]
    if len(workloads) == 1 and workloads[0].container:
        return f"{workloads[0].name} ({workloads[0].container})"
    names = ", ".join(workload.name for workload in workloads[:_NAMES_SHOWN])
    more = len(workloads) - _NAMES_SHOWN
    return f"{names} and {count(more, 'other')}" if more > 0 else names


def _pod_names(accounts: Sequence[Account]) -> dict[str, str]:
    """By a workload's full name, its pod's. The namespace is left out while there is only one."""
    pods = [account.explanation.workload for account in accounts if account.explanation.workload.pod]
    one_namespace = len({workload.namespace for workload in pods}) == 1
    return {workload.name: str(workload.pod) if one_namespace else workload.name for workload in pods}


def _merged(accounts: Sequence[Account], names: dict[str, str]) -> tuple[Stack, ...]:
    return merge_stacks(
        replace(stack, pods=(name,) if (name := names.get(account.explanation.workload.name)) else ())
        for account in accounts
        for stack in account.explanation.stacks
    )
