"""Publishes a verdict as an annotation of its pod."""

from poll_pipeline.kube.client import ApiError, Kube, resource_path
from poll_pipeline.published import VERDICT_ANNOTATION, Publication
from poll_pipeline.sinks.outbox import DeliveryError
from poll_pipeline.verdict import Workload


def annotate(kube: Kube, publication: Publication) -> None:
    set_annotation(kube, publication.verdict.workload, VERDICT_ANNOTATION, publication.to_json())


def set_annotation(kube: Kube, workload: Workload, name: str, text: str | None) -> None:
    """With no text, remove it."""
    # A uid cannot change, so the patch fails on a later pod of the same name.
    patch = {"metadata": {"uid": workload.uid, "annotations": {name: text}}}
    try:
        kube.patch(resource_path(workload.namespace, "pods", workload.pod or ""), patch)
    except ApiError as error:
        pod_has_gone = error.status == 404 or (error.status in (409, 422) and "uid" in str(error).lower())
        if not pod_has_gone:
            raise DeliveryError(f"cannot annotate a pod: {error}", retry=error.status != 422) from None
