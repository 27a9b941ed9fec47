"""Many verdicts as a table, in kubectl's manner: one line each, so that grep and awk work on it."""

import time
from collections.abc import Sequence

from poll_pipeline.durations import describe_duration
from poll_pipeline.text import printable
from poll_pipeline.verdict import Verdict

_HEADINGS = ("NAMESPACE", "POD", "STATUS", "REASON", "CONFIDENCE", "FOR")
# A tenant may have written the text.
_LONGEST_REASON, _LONGEST_SUMMARY = 32, 300


def print_table(verdicts: Sequence[Verdict]) -> None:
    now = time.time()
    rows = [(*_HEADINGS, "SUMMARY"), *(_cells(verdict, now) for verdict in verdicts)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADINGS))]
    for *cells, summary in rows:
        print(printable("  ".join([*map(str.ljust, cells, widths), summary])))


def _cells(verdict: Verdict, now: float) -> tuple[str, ...]:
    held = describe_duration(max(0.0, now - verdict.since.timestamp())).replace(" ", "")
    return (
        verdict.workload.namespace or "",
        verdict.workload.pod or "",
        verdict.status,
        verdict.reason[:_LONGEST_REASON],
        verdict.confidence,
        held,
        verdict.summary[:_LONGEST_SUMMARY],
    )
