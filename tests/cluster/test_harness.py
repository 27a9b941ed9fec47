"""The test cluster gives the other tests what they rely on."""

import socket

import pytest

from tests.cluster.manifests import BUSYBOX, NO_SHELL, USER, job, rule
from tests.support.waiting import wait_for

SERVER = ["python3", "-m", "http.server", "--directory", "/shared", "8000"]


@pytest.fixture(scope="module")
def pods(namespace):
    (namespace.shared / "greeting").write_text("hello")
    (namespace.shared / "greeting").chmod(0o644)
    ready = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    pods = namespace.start(
        namespace.pod("busybox", "sleep infinity", image=BUSYBOX),
        namespace.pod("python", "sleep infinity"),
        namespace.pod("no-shell", SERVER, image=NO_SHELL, readinessProbe=ready),
    )
    namespace.kubectl("wait", "--for=condition=Ready", "pod/no-shell", "--timeout=120s")
    return pods


@pytest.mark.parametrize("pod", ["busybox", "python", "no-shell"])
def test_each_image_runs_as_a_non_root_user_who_can_read_the_workloads(namespace, pods, pod):
    assert namespace.exec(pod, "id", "-u").strip() == str(USER)
    assert ".py" in namespace.exec(pod, "ls", "-R", "/workloads")


def test_the_image_without_a_shell_has_none(namespace, pods):
    result = namespace.run("kubectl", "exec", "no-shell", "--", "sh", "-c", "true")
    assert "executable file not found" in result.stderr


def test_a_job_reaches_another_pod(namespace, pods):
    url = f"http://{pods['no-shell']['status']['podIP']}:8000/greeting"
    namespace.apply(job(namespace.pod("client", ["wget", "-qO-", url], image=BUSYBOX)))
    namespace.wait_for("job/client", lambda job: job["status"].get("succeeded"), "success")
    assert namespace.kubectl("logs", "job/client") == "hello"


def test_a_test_reaches_a_pod(cluster, pods):
    address = (pods["no-shell"]["status"]["podIP"], 8000)
    with cluster.network(), socket.create_connection(address, timeout=30) as connection:
        assert connection.getsockname()[0].startswith("10.88.")


def test_a_service_account_may_do_only_what_its_rules_allow(namespace, pods):
    reader = namespace.kubeconfig_for("reader", rule("pods", "get"))
    wait_for(lambda: namespace.run("kubectl", "get", "pod/python", kubeconfig=reader).stdout, "the Role")
    assert "Forbidden" in namespace.run("kubectl", "exec", "python", "--", "true", kubeconfig=reader).stderr
