"""Who is told what, with the chart, real receivers, Prometheus and Alertmanager. The tests run in order."""

import json
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.cluster.chart import installed, is_running
from tests.cluster.harness.config import NODE_IP
from tests.cluster.monitoring import monitored
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

TEAM = "example.com/team"
SETTINGS = {"stall_after": 20, "interval": 2, "probe_timeout": 30, "takeover_after": 10}
HANDOVER = "poll-pipeline/gang-messages"
# Rank 0 logs, and the others wait for it on a socket. The file `oom-GANG` makes rank 1 outgrow its limit,
# `hang-GANG` makes rank 0 wait too, and each rank raises an error when it loses a peer.
RANK = """
import itertools, os, select, socket, sys, threading, time
gang, rank = sys.argv[1], int(sys.argv[2])
def outgrow():
    while not os.path.exists(f"/shared/oom-{gang}"):
        time.sleep(1)
    b"x" * (1 << 30)
def save_checkpoint():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()
if rank == 0:
    server = socket.create_server(("", 29500))
    with open(f"/shared/{gang}.partial", "w") as file:
        file.write(socket.gethostbyname(socket.gethostname()))
    os.rename(f"/shared/{gang}.partial", f"/shared/{gang}")
    peers = []
    for shard in itertools.count():
        ready = select.select([server, *peers], [], [], 0.5)[0]
        if ready == [server]:
            peers.append(server.accept()[0])
        elif ready:
            break
        print("prepared shard", shard, flush=True)
        if os.path.exists(f"/shared/hang-{gang}"):
            save_checkpoint()
else:
    while not os.path.exists(f"/shared/{gang}"):
        time.sleep(0.5)
    peer = socket.create_connection((open(f"/shared/{gang}").read(), 29500))
    if rank == 1 and gang != "hung":
        threading.Thread(target=outgrow, daemon=True).start()
    peer.recv(1)
raise ConnectionError("hunter2")
"""


def ranks(namespace, gang, team):
    (namespace.shared / "rank.py").write_text(RANK)
    labels = {"poll-pipeline/gang": gang, TEAM: team}
    resources = {"requests": {"cpu": "10m"}, "limits": {"memory": "64Mi"}}
    return [
        namespace.pod(
            f"{gang}-{n}", ["python3", "/shared/rank.py", gang, n], labels=labels, resources=resources
        )
        for n in range(3)
    ]


def routing(**receivers):
    """Alertmanager's configuration, with a receiver for each team."""
    routes = [{"matchers": [f"label_example_com_team={team}"], "receiver": team} for team in receivers]
    hooks = [{"name": team, "webhook_configs": [{"url": each.url}]} for team, each in receivers.items()]
    timing = {"group_by": ["..."], "group_wait": "1s"}
    return {
        "route": {"receiver": "nobody", "routes": routes, **timing},
        "receivers": [{"name": "nobody"}, *hooks],
    }


@pytest.fixture(scope="module")
def site(cluster, namespace, image, tmp_path_factory):
    with ExitStack() as stack:
        with cluster.network():
            names = "vision", "down", "rest", "paged_vision", "paged_speech"
            site = SimpleNamespace(**{name: stack.enter_context(Receiver(NODE_IP)) for name in names})
        site.down.status = 503
        settings = SETTINGS | {
            "pod_labels": [TEAM],
            "stacks_in_metrics": True,
            "webhook_url": site.rest.url,
            "webhook_format": "slack",
            "webhook_routes": [
                {"name": "down", "labels": {TEAM: "robots"}, "url": site.down.url},
                {
                    "name": "vision",
                    "labels": {TEAM: "vision"},
                    "namespaces": [namespace.name],
                    "url": site.vision.url,
                },
            ],
        }
        release = stack.enter_context(
            installed(namespace, image, settings=settings, watchNamespace=namespace.name)
        )
        wait_for(lambda: release.agents() and record(namespace), "the agent and the controller", 180, pause=1)
        alertmanager = routing(vision=site.paged_vision, speech=site.paged_speech)
        directory = tmp_path_factory.mktemp("monitoring")
        stack.enter_context(monitored(cluster, directory, release, alertmanager=alertmanager))
        gangs = (pod for gang in ("hung", "oom", "orphan") for pod in ranks(namespace, gang, "vision"))
        stuck = ["python3", "-c", "import threading; threading.Event().wait()"]
        alone = (
            namespace.pod("stuck", stuck, labels={TEAM: "speech"}),
            namespace.pod("unheard", stuck, labels={TEAM: "robots"}),
            namespace.pod("healthy", "while sleep 1; do echo step $((n += 1)); done"),
        )
        namespace.start(*release.watched(*gangs, *alone))
        yield site
        print(*said(site.vision), *said(site.rest), sep="\n")


def record(namespace):
    leases = namespace.get("leases", f"--selector={HANDOVER}")
    return (
        next((json.loads(each["metadata"]["annotations"][HANDOVER]) for each in leases["items"]), None)
        if leases
        else None
    )


def settle(namespace):
    """Until the controller has weighed all that has happened so far, and the agent has read that."""
    moment = time.time() + 2 * SETTINGS["interval"]
    wait_for(lambda: record(namespace)["until"] > moment, "the controller's record", 120, pause=1)


def said(receiver, about=""):
    texts = (json.loads(post.body)["text"].splitlines() for post in receiver.posts)
    return [lines for lines in texts if about in lines[0]]


def until(condition, what):
    return wait_for(condition, what, 150, pause=0.5)


def test_a_stall_goes_to_its_team_while_another_teams_webhook_is_down(site, namespace):
    until(lambda: said(site.rest, "/stuck has stalled") and site.down.posts, "both stalls")
    assert {lines[0].split()[0] for lines in said(site.down)} == {f"{namespace.name}/unheard"}


def test_a_healthy_gang_whose_ranks_wait_is_never_called_stalled(site, namespace):
    def own_status(pod):
        return json.loads(pod["metadata"]["annotations"].get("poll-pipeline/verdict", "{}")).get("status")

    namespace.wait_for("pod/hung-2", lambda pod: own_status(pod) == "stalled")
    settle(namespace)
    assert said(site.vision) == []


def test_a_hang_and_an_oom_kill_make_one_message_each(site, namespace):
    for trigger in ("hang-hung", "oom-oom"):
        (namespace.shared / trigger).touch()
    until(lambda: said(site.vision, "/hung") and said(site.vision, "/oom"), "both messages")
    namespace.wait_for_phase("oom-2", "Failed")
    settle(namespace)
    [hang], [death] = said(site.vision, "/hung"), said(site.vision, "/oom")
    assert hang[0].startswith(f"The gang {namespace.name}/hung has stalled")
    assert "save_checkpoint (rank.py:" in " ".join(hang)
    assert death[0] == f"The gang {namespace.name}/oom has died (oom-killed)."
    assert death[-1].endswith(" oom-1")


def test_alertmanager_routes_by_the_label_and_the_alert_names_the_function(site):
    def alerts(receiver):
        found = (alert for post in receiver.posts for alert in json.loads(post.body)["alerts"])
        return {each["labels"].get("gang") or each["labels"]["pod"]: each["annotations"] for each in found}

    until(lambda: "hung" in alerts(site.paged_vision) and alerts(site.paged_speech), "the alerts")
    assert alerts(site.paged_vision).keys() <= {"hung", "oom"}
    assert list(alerts(site.paged_speech)) == ["stuck"]
    assert "Stuck in <module> (<string>:1)." in alerts(site.paged_speech)["stuck"]["description"]


def test_a_deletion_closes_a_stall_in_one_line_and_is_otherwise_no_news(site, namespace):
    namespace.kubectl(
        "delete", "pods", "healthy", "stuck", *(f"{g}-{n}" for g in ("hung", "oom") for n in range(3))
    )
    until(lambda: len(said(site.vision, "/hung")) > 1 and said(site.rest, "deleted"), "the endings")
    settle(namespace)
    assert said(site.vision)[2:] == [[f"The gang {namespace.name}/hung was deleted."]]
    assert [lines for lines in said(site.rest) if "has stalled" not in lines[0]] == [
        [f"{namespace.name}/stuck was deleted."]
    ]


def test_members_speak_once_the_controller_is_gone_and_it_repeats_nothing(site, namespace):
    controller = namespace.kubectl("get", "deployments", "--output=name").strip()
    namespace.kubectl("scale", controller, "--replicas=0")
    until(
        lambda: not any(map(is_running, namespace.pods("app.kubernetes.io/component=controller"))),
        "it to stop",
    )
    (namespace.shared / "oom-orphan").touch()
    until(lambda: len(said(site.vision, "/orphan")) == 3, "the members")
    namespace.kubectl("scale", controller, "--replicas=1")
    settle(namespace)
    settle(namespace)
    names = sorted(lines[0].split()[0] for lines in said(site.vision)[3:])
    assert names == [f"{namespace.name}/orphan-{n}" for n in range(3)]
    assert "hunter2" not in json.dumps(said(site.vision))
