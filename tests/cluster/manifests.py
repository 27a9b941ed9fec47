"""Manifests for test workloads, as locked down as a careful team's: non-root, on a read-only root."""

from tests.cluster.harness.images import BUSYBOX, NO_SHELL, PYTHON

__all__ = ["BUSYBOX", "NO_SHELL", "PYTHON", "USER", "container", "job", "pod", "rule"]

USER = 1000


def container(command, *, name="main", image=PYTHON, env=None, **fields):
    """A container. A string command goes to `sh -c`; `fields` replace the container's own."""
    words = ["sh", "-c", command] if isinstance(command, str) else [str(word) for word in command]
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "Never",
        "command": words,
        "env": [{"name": key, "value": str(value)} for key, value in (env or {}).items()],
        "securityContext": {
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "workloads", "mountPath": "/workloads", "readOnly": True},
            {"name": "shared", "mountPath": "/shared"},
        ],
    } | fields


def pod(name, command, *, host_paths, labels=None, annotations=None, spec=None, **container_options):
    """A pod with one container. `spec` replaces fields of the pod's spec."""
    defaults = {
        "containers": [container(command, **container_options)],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [
            {"name": "tmp", "emptyDir": {}},
            *({"name": volume, "hostPath": {"path": str(path)}} for volume, path in host_paths.items()),
        ],
    }
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": defaults | (spec or {})}


def job(pod, **job_spec):
    """A Job that runs `pod` under the pod's name. `job_spec` replaces fields of the Job's spec."""
    metadata = dict(pod["metadata"])
    name = metadata.pop("name")
    spec = {"backoffLimit": 0, "template": {"metadata": metadata, "spec": pod["spec"]}} | job_spec
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def rule(resources, verbs, group=""):
    """A Role's rule, as in rule("pods pods/log", "get list")."""
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}
