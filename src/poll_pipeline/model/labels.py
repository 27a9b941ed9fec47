"""The pod labels that the administrator chose to carry into verdicts, metrics and incidents."""

import re
from collections.abc import Iterable, Mapping

from poll_pipeline.model.pod import Pod


def chosen_labels(pod: Pod | None, names: Iterable[str]) -> dict[str, str]:
    return {name: pod.labels[name] for name in names if name in pod.labels} if pod else {}


def gang_labels(members: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Every label that some member has. Where they differ the least value holds, whatever their order."""
    return dict(sorted({item for labels in members for item in labels.items()}, reverse=True))


def metric_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """`example.com/team` becomes `label_example_com_team`, as in kube-state-metrics."""
    return {f"label_{re.sub('[^A-Za-z0-9]', '_', name)}": value for name, value in labels.items()}
