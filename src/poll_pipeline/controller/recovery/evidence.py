"""Keeps the verdicts on which the latest evictions rested. The pods' own annotations go with the pods."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from poll_pipeline.kube.client import Kube
from poll_pipeline.kube.configmaps import read_config_map, write_config_map
from poll_pipeline.verdict import Verdict

# Together these stay under a ConfigMap's 1 MiB.
MOST_ENTRIES = 50
LARGEST_ENTRY = 16_000
_SOCKETS_KEPT = 20


def save_evidence(kube: Kube, namespace: str, name: str, job: str, verdicts: Sequence[Verdict]) -> None:
    """`verdicts` come in order of importance, since those of a large gang don't all fit."""
    read = read_config_map(kube, namespace, name)
    now = datetime.now(UTC)
    entries = {**read.data, f"{now:%Y%m%dT%H%M%S.%fZ}.json": entry(job, verdicts, now)}
    write_config_map(kube, read, dict(sorted(entries.items())[-MOST_ENTRIES:]))


def entry(job: str, verdicts: Sequence[Verdict], now: datetime) -> str:
    namespace, _, owner = job.partition("/")
    heading = {"schema": 1, "time": f"{now:%Y-%m-%dT%H:%M:%SZ}", "namespace": namespace, "owner": owner}

    def text(count: int) -> str:
        kept = [_shortened(verdict).to_dict() for verdict in verdicts[:count]]
        return json.dumps(heading | {"pods": len(verdicts), "verdicts": kept}, separators=(",", ":"))

    count = 0
    while count < len(verdicts) and len(text(count + 1)) <= LARGEST_ENTRY:
        count += 1
    return text(count)


def _shortened(verdict: Verdict) -> Verdict:
    evidence = verdict.evidence
    return replace(verdict, evidence=replace(evidence, sockets=evidence.sockets[:_SOCKETS_KEPT]))
