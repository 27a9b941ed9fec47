"""What a pod's JSON says about which container to watch, and about its removal."""

import pytest

from tests.pods.made_up import (
    RUNNING,
    deleted_at,
    disrupted,
    exited,
    owned_by,
    pod,
    stamp,
    status_of,
    waiting,
)

PENDING = waiting("PodInitializing")


def with_limits(name, limits):
    return {"name": name, "resources": {"limits": limits}}


@pytest.mark.parametrize(
    ("default", "limits", "chosen"),
    [
        (None, {}, "proxy"),
        (None, {"nvidia.com/gpu": "1"}, "main"),
        (None, {"nvidia.com/mig-1g.5gb": "1"}, "main"),
        (None, {"nvidia.com/gpu": "0"}, "proxy"),
        ("shell", {"amd.com/gpu": "8"}, "shell"),
        ("absent", {"amd.com/gpu": "8"}, "main"),
    ],
)
def test_the_default_container_comes_first_then_one_with_a_gpu_then_the_first(default, limits, chosen):
    containers = [{"name": "proxy"}, with_limits("main", limits), {"name": "shell"}]
    annotations = {"kubectl.kubernetes.io/default-container": default} if default else {}
    found = pod(metadata={"annotations": annotations}, spec={"containers": containers})
    assert found.container(None).name == chosen


@pytest.mark.parametrize(
    ("fetch", "unpack", "chosen"),
    [
        (RUNNING, PENDING, "fetch"),
        (exited(1), PENDING, "fetch"),
        (exited(0), RUNNING, "unpack"),
        (exited(0), exited(0), "main"),
    ],
)
def test_the_init_container_at_work_is_watched_and_a_native_sidecar_is_not(fetch, unpack, chosen):
    inits = [{"name": "sidecar", "restartPolicy": "Always"}, {"name": "fetch"}, {"name": "unpack"}]
    statuses = [status_of("sidecar", RUNNING), status_of("fetch", fetch), status_of("unpack", unpack)]
    found = pod(PENDING, spec={"initContainers": inits}, status={"initContainerStatuses": statuses})
    assert found.container(None).name == chosen
    assert found.container("sidecar").running
    assert found.container("absent") is None


@pytest.mark.parametrize(
    ("metadata", "status", "expected"),
    [
        ({}, {}, None),
        (deleted_at(100), {}, ("deleted", 100)),
        (deleted_at(105), disrupted("EvictionByEvictionAPI"), ("evicted", 100)),
        ({}, disrupted("PreemptionByScheduler"), ("preempted", 100)),
        ({}, disrupted("PreemptionByScheduler", status="False"), None),
        ({}, {"reason": "Evicted"}, ("evicted", None)),
    ],
)
def test_a_removal_is_named_with_the_time_at_which_it_began(metadata, status, expected):
    assert pod(metadata=metadata, status=status).disruption == expected


@pytest.mark.parametrize(
    ("metadata", "service", "job"),
    [
        ({}, False, None),
        (owned_by("ReplicaSet", "apps/v1"), True, None),
        (owned_by("StatefulSet", "apps/v1"), False, None),
        ({"labels": {"notebook-name": "a"}}, True, None),
        (owned_by("Job", "batch/v1"), False, "owner"),
        (owned_by("Job", "batch.volcano.sh/v1alpha1"), False, None),
    ],
)
def test_owners_and_labels_tell_services_from_jobs(metadata, service, job):
    found = pod(metadata=metadata)
    assert (found.is_service, found.job_name) == (service, job)


@pytest.mark.parametrize(
    ("created", "index", "replaced"), [(110, "0", True), (110, "1", False), (50, "0", False)]
)
def test_only_a_later_pod_of_the_same_index_replaces_a_failed_one(created, index, replaced):
    def ranked(index):
        return {"annotations": {"batch.kubernetes.io/job-completion-index": index}}

    other = pod(metadata=ranked(index) | {"creationTimestamp": stamp(created)})
    assert pod(exited(1, at=100), metadata=ranked("0")).was_replaced_by(other) is replaced
