"""Kubernetes Events on a workload's pod."""

from poll_pipeline.kube.client import ApiError, Kube, resource_path
from poll_pipeline.sinks.outbox import DeliveryError
from poll_pipeline.text import printable
from poll_pipeline.verdict import STALLS, Status, Verdict

_LONGEST_MESSAGE = 1024
_ALREADY_THERE = 409


def post_status_event(kube: Kube, verdict: Verdict, delivery: str) -> None:
    message = f"{verdict.status} ({verdict.reason}, {verdict.confidence}): {verdict.summary}"
    post_event(
        kube,
        verdict,
        delivery,
        reason=verdict.status.title().replace("-", ""),
        message=f"{message} {verdict.remedy.text}" if verdict.remedy else message,
        warning=verdict.status in (*STALLS, Status.DEAD),
    )


def post_event(
    kube: Kube, verdict: Verdict, delivery: str, *, reason: str, message: str, warning: bool
) -> None:
    """`delivery` goes into the Event's name, so a retry of one that did arrive makes no second."""
    workload, moment = verdict.workload, f"{verdict.time:%Y-%m-%dT%H:%M:%SZ}"
    event = {
        "metadata": {"name": f"{(workload.pod or '')[:200].rstrip('.-')}.{delivery}"},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": workload.namespace,
            "name": workload.pod,
            "uid": workload.uid,
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": printable(message[:_LONGEST_MESSAGE]),
        "source": {"component": "poll-pipeline"},
        "firstTimestamp": moment,
        "lastTimestamp": moment,
        "count": 1,
    }
    try:
        kube.request("POST", resource_path(workload.namespace, "events"), body=event)
    except ApiError as error:
        if error.status != _ALREADY_THERE:
            # A namespace that is being deleted refuses for good. An API server that is starting says 403 too.
            refused = error.status in (400, 404, 422) or "being terminated" in str(error)
            raise DeliveryError(f"cannot create an Event: {error}", retry=not refused) from None
