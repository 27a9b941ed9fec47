"""The node source on a real node, with only the two capabilities that the chart gives it."""

from pathlib import Path

import pytest

from tests.cluster.harness import lifecycle
from tests.cluster.manifests import NO_SHELL
from tests.cluster.watching import (
    PATIENCE,
    WINDOW,
    Watch,
    after,
    open_gate,
    settings,
    shell_pod,
    start_all,
    start_server,
    was_probed,
    workload,
)
from tests.support.stream import VerdictStream
from tests.support.waiting import wait_for

CONFINED = ("setpriv", "--bounding-set=-all,+sys_ptrace,+dac_read_search", "--no-new-privs")
STEPS = "for i in $(seq 9999); do echo step $i; sleep 1; done"
NAMED_JOB = f"({after('end')}) >/tmp/out & echo $! >/tmp/pid; wait; exec sleep infinity"


class NodeWatch(Watch):
    def __init__(self, cluster, namespace):
        agent = ("python", Path(__file__).with_name("node_agent.py"), cluster.node_name, namespace.name)
        VerdictStream.__init__(self, lifecycle.on_node(*CONFINED, *agent, WINDOW, namespace.shared / "stop"))


@pytest.fixture(scope="module")
def watch(cluster, namespace):
    marks = namespace.shared / "marks"
    marks.touch()
    marks.chmod(0o666)
    server = start_server(namespace)
    pods = [
        namespace.pod("wedged", workload("wedges.py wedged-tls", server, "wedged"), image=NO_SHELL),
        namespace.pod(
            "download",
            workload("transfers.py slow-download-tls", server, "download"),
            spec={"hostNetwork": True},
        ),
        shell_pod(namespace, "printing", STEPS),
        shell_pod(
            namespace, "to-file", f"({STEPS}) >/tmp/a.log", annotations=settings(log_globs="/tmp/*.log")
        ),
        shell_pod(namespace, "named", NAMED_JOB, annotations=settings(pid_file="/tmp/pid")),
        shell_pod(
            namespace,
            "link",
            "ln -s /var/log/pods /tmp/link; exec sleep 3000",
            annotations=settings(output_globs="/tmp/link/**", log_globs="/../../var/log/pods/**/*.log"),
        ),
    ]
    start_all(namespace, *pods)
    with NodeWatch(cluster, namespace) as watch:
        try:
            for pod in pods:
                watch.until(pod["metadata"]["name"], was_probed)
            open_gate(namespace, "go")
            yield watch
        finally:
            # nsenter does not pass a signal on.
            open_gate(namespace, "stop")
            wait_for(lambda: watch.exit_code is not None, "the agent to end", PATIENCE)


def test_the_founding_incident_is_named_in_an_image_without_a_shell(watch):
    verdict = watch.until("wedged", status="transfer-wedged", confidence="high")
    assert (verdict["reason"], verdict["evidence"]["blind"]) == ("close-wait-unread", [])


def test_a_host_network_pods_download_is_seen_on_its_own_sockets(watch):
    assert watch.until("download", lambda verdict: verdict["evidence"]["network"]["state"] == "advancing")


@pytest.mark.parametrize("pod", ["printing", "to-file"])
def test_log_lines_are_seen_without_the_api(watch, pod):
    assert watch.until(pod, lambda verdict: verdict["evidence"]["logs"]["state"] == "advancing")


def test_a_pid_file_names_a_process_in_its_own_container(namespace, watch):
    alive = watch.until("named", lambda verdict: verdict["workload"]["pid"] and was_probed(verdict))
    assert alive["status"] != "dead"
    open_gate(namespace, "end")
    ended = watch.until("named", lambda verdict: verdict["status"] in ("dead", "done"))
    assert ended["workload"]["pid"] == alive["workload"]["pid"]


def test_a_tenants_link_does_not_reach_the_nodes_files(watch):
    evidence = watch.first_stall("link")["evidence"]
    assert (evidence["outputs"]["age_seconds"], evidence["logs"]["age_seconds"]) == (None, None)
