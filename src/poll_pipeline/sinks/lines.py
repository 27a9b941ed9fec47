"""One line on standard output for each verdict."""

from poll_pipeline.text import printable
from poll_pipeline.verdict import Verdict


def print_json(verdict: Verdict) -> None:
    print(verdict.to_json(), flush=True)


def print_plain(verdict: Verdict, name: str | None = None) -> None:
    sentences = [verdict.summary, *(f"Note: {advisory.summary}" for advisory in verdict.advisories)]
    sentences += [
        f"Blind to {blind.signal}: {blind.why}." for blind in verdict.evidence.blind if blind.signal != "all"
    ]
    if verdict.remedy:
        sentences.append(verdict.remedy.text)
    heading = f"{name or verdict.workload.name} {verdict.status} ({verdict.reason}, {verdict.confidence})"
    print(printable(f"{verdict.time:%Y-%m-%dT%H:%M:%SZ} {heading}: {' '.join(sentences)}"), flush=True)
