"""One line on standard output for each verdict."""

from poll_pipeline.text import printable
from poll_pipeline.verdict import Gang, GangRole, Verdict


def describe_gang(gang: Gang) -> str:
    victim = " This pod is a victim." if gang.role is GangRole.VICTIM else ""
    return f"{gang.name} is {gang.status}. {gang.summary}{victim}"


def print_json(verdict: Verdict) -> None:
    print(verdict.to_json(), flush=True)


def print_plain(verdict: Verdict, name: str | None = None) -> None:
    sentences = [verdict.summary, *(f"Note: {advisory.summary}" for advisory in verdict.advisories)]
    sentences += [
        f"Blind to {blind.signal}: {blind.why}." for blind in verdict.evidence.blind if blind.signal != "all"
    ]
    if verdict.gang:
        sentences.append(f"Gang {describe_gang(verdict.gang)}")
    if verdict.remedy:
        sentences.append(verdict.remedy.text)
    heading = f"{name or verdict.workload.name} {verdict.status} ({verdict.reason}, {verdict.confidence})"
    print(printable(f"{verdict.time:%Y-%m-%dT%H:%M:%SZ} {heading}: {' '.join(sentences)}"), flush=True)
