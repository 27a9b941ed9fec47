"""Publishes a verdict as an annotation of its pod."""

from poll_pipeline.kube.client import ApiError, Kube, resource_path
from poll_pipeline.published import VERDICT_ANNOTATION, Publication
from poll_pipeline.sinks.outbox import DeliveryError


def annotate(kube: Kube, publication: Publication) -> None:
    workload = publication.verdict.workload
    # A uid cannot change, so the patch fails on a later pod of the same name.
    patch = {"metadata": {"uid": workload.uid, "annotations": {VERDICT_ANNOTATION: publication.to_json()}}}
    try:
        kube.patch(resource_path(workload.namespace, "pods", workload.pod or ""), patch)
    except ApiError as error:
        pod_has_gone = error.status == 404 or (error.status in (409, 422) and "uid" in str(error).lower())
        if not pod_has_gone:
            raise DeliveryError(f"cannot annotate a pod: {error}", retry=error.status != 422) from None
