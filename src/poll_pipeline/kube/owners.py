"""The objects that control pods."""

from poll_pipeline.kube.client import ApiError, Kube, resource_path
from poll_pipeline.pod import Json


def read_owner(kube: Kube, namespace: str, reference: Json) -> Json | None:
    """What an owner reference names. None if that has gone, even if another has taken its name."""
    # True of every kind that recovery knows, and it saves the discovery API.
    resource = f"{reference['kind'].lower()}s"
    try:
        owner = kube.get(resource_path(namespace, resource, reference["name"], group=reference["apiVersion"]))
    except ApiError as error:
        if error.status != 404:
            raise
        return None
    return owner if reference.get("uid") in (None, owner["metadata"]["uid"]) else None
