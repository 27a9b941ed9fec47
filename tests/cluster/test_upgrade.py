"""The last release's chart and image, built from git, are upgraded in the middle of a bad night.

The cluster can pull from no registry, so each chart is packaged as `make push` does it, and its image is loaded.
"""

import json
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.cluster.chart import CHART, WATCHED_BY, is_running
from tests.cluster.harness.host import CHECKOUT, call
from tests.cluster.image import REPOSITORY, build_image
from tests.cluster.recovering import POLICY, STOP, WORK_UNTIL, Stage, published
from tests.cluster.test_incidents import DEADLOCK, TWO_GPUS
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

RELEASED = "02c7f31"
WINDOW = 12
SHARE = {"requests": {"cpu": "20m"}}
OURS = "app.kubernetes.io/name=poll-pipeline"


def packaged(chart, image, directory):
    call("helm", "package", chart, f"--app-version={image.tag}", f"--destination={directory}")
    (archive,) = directory.glob("*.tgz")
    return archive


@pytest.fixture(scope="module")
def old_chart(cluster, tmp_path_factory):
    source, archive = tmp_path_factory.mktemp("released"), tmp_path_factory.mktemp("git") / "source.tar"
    call("git", "-C", CHECKOUT, "archive", f"--output={archive}", RELEASED)
    call("tar", "--extract", f"--file={archive}", f"--directory={source}")
    return packaged(source / "helm" / "poll-pipeline", build_image(cluster, source), source / "dist")


class Site(Stage):
    """A release with recovery, incidents and a webhook."""

    def __init__(self, namespace, receiver):
        super().__init__(namespace, {WATCHED_BY: namespace.name})
        self.receiver = receiver
        self.values = namespace.shared.parent / "values.yaml"
        settings = {"stall_after": WINDOW, "interval": 2, "probe_timeout": 30, "takeover_after": 10}
        values = {
            "image": {"repository": REPOSITORY, "pullPolicy": "Never"},
            "selector": f"{WATCHED_BY}={namespace.name}",
            "watchNamespace": namespace.name,
            "node": {"stateHostPath": "/run/poll-pipeline"},
            "resources": {"requests": {"cpu": "200m"}},
            "controller": {"resources": {"requests": {"cpu": "200m"}}},
            "settings": settings | {"lease_interval": 10, "webhook_url": receiver.url},
            "incidents": {"enabled": True},
            "admissionPolicy": {"enabled": True},
            "recovery": POLICY,
        }
        self.values.write_text(json.dumps(values))

    def wait_for(self, condition, what):
        try:
            return wait_for(condition, what, 300, pause=2)
        except TimeoutError as error:
            error.add_note(f"{self.messages()}\n{self.namespace.kubectl('get', 'pods,incidents')}")
            error.add_note(self.log("controller")[-4000:])
            raise

    def log(self, component):
        return self.namespace.kubectl("logs", f"-l=app.kubernetes.io/component={component}", "--tail=-1")

    def messages(self):
        """How many the receiver took, by the job's name and the status."""
        taken = (json.loads(post.body) for post in self.receiver.posts if post.answered == 200)
        return Counter((one["workload"]["pod"].partition("-")[0], one["status"]) for one in taken)

    def incidents(self):
        return {found["metadata"]["uid"]: found["spec"] for found in self._all("incidents")}

    def open_incidents(self):
        return sorted(one["owner"] for one in self.incidents().values() if not one.get("ending"))

    def stall_events(self):
        events = (event for event in self._all("events") if event["reason"] == "Stalled")
        return Counter(event["involvedObject"]["name"] for event in events)

    def attempts(self):
        found = self.namespace.get(f"configmap/{self.namespace.name}-poll-pipeline-recovery") or {}
        state = json.loads(found.get("data", {}).get("state.json", "{}"))
        return [record["count"] for record in state.get("attempts", {}).values()]

    def ask(self, *command, **options):
        done = self.namespace.run("poll-pipeline", *command, **options)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def totals_of_steps(self, kubeconfig):
        verdicts = self.ask("status", "--json", kubeconfig=kubeconfig)
        return [verdict["progress"]["total"] for verdict in verdicts if verdict["progress"]]

    def runs_only(self, image):
        pods = self.namespace.pods(OURS)
        images = [pod["spec"]["containers"][0]["image"] for pod in pods]
        return images == [str(image)] * 2 and all(map(is_running, pods))

    def gang(self, name, gate):
        options = {"annotations": {}, "labels": {"poll-pipeline/gang": name}, "resources": SHARE}
        return [self.pod(f"{name}-{n}", f"{WORK_UNTIL.format(gate)}; {STOP}", **options) for n in range(2)]

    def _all(self, kind):
        return (self.namespace.get(kind) or {"items": []})["items"]


@contextmanager
def site_with(cluster, chart):
    with cluster.network():
        receiver = Receiver(cluster.node_ip)
    with receiver, cluster.new_namespace("upgrade") as namespace:
        site = Site(namespace, receiver)
        try:
            namespace.helm("install", namespace.name, chart, f"--values={site.values}")
            yield site
        finally:
            namespace.helm("uninstall", namespace.name, "--ignore-not-found")


def have_a_bad_night(site):
    """A pod and a gang hang, a pod crashes, a Job is recovered once, and one message finds the receiver down."""
    twice = (
        f"if mkdir /shared/first; then {WORK_UNTIL.format('go')}; {STOP}; exit 1; fi; "
        f"if mkdir /shared/second; then {WORK_UNTIL.format('again')}; {STOP}; exit 1; fi"
    )
    plain = {"annotations": {}, "resources": SHARE}
    labels = site.labels | {"app": "locked"}
    site.begin(
        9,
        site.namespace.pod("locked", DEADLOCK, labels=labels, annotations=TWO_GPUS, resources=SHARE),
        *site.gang("ring", "go"),
        *site.gang("later", "again"),
        site.job("retried", twice, resources=SHARE),
        site.pod("crashed", f"{WORK_UNTIL.format('go')}; exit 7", **plain),
        site.pod("unheard", f"{WORK_UNTIL.format('crash')}; exit 7", **plain),
        site.pod("healthy", "while sleep 1; do echo step $((i += 1))/99999; done", **plain),
    )
    site.open("go")
    site.wait_for(lambda: (site.namespace.shared / "second").exists(), "the Job's replacement")
    site.wait_for(lambda: site.open_incidents() == ["Pod/locked", "ring"], "two open incidents")
    told = Counter({("locked", "stalled"): 1, ("ring", "stalled"): 2, ("retried", "stalled"): 1})
    site.wait_for(lambda: site.messages() >= told and site.messages()["crashed", "dead"], "the messages")
    site.receiver.status = 503
    site.open("crash")
    site.wait_for(lambda: any(b'"unheard"' in post.body for post in site.receiver.posts), "a refused message")
    ended = ["Pod/unheard", "failed"]
    site.wait_for(
        lambda: any([one["owner"], one.get("ending")] == ended for one in site.incidents().values()),
        "its end",
    )


@pytest.mark.parametrize("flag", ["--values={}", "--reuse-values"], ids=["file", "reuse"])
def test_an_upgrade_loses_nothing_and_repeats_nothing(cluster, old_chart, image, tmp_path, flag):
    with site_with(cluster, old_chart) as site:
        namespace = site.namespace
        have_a_bad_night(site)
        messages, incidents, events = site.messages(), site.incidents(), site.stall_events()
        stall = published(namespace.get("pod/locked"))
        assert site.attempts() == [1]

        namespace.helm("upgrade", namespace.name, packaged(CHART, image, tmp_path), flag.format(site.values))
        site.wait_for(lambda: site.runs_only(image), "the new agent and controller")
        site.receiver.status = 200
        site.wait_for(lambda: site.messages()["unheard", "dead"], "the message that was owed")
        site.wait_for(lambda: namespace.get("gpubills"), "the new controller to lead")
        # Long enough for a stall to be found anew, or for a gang's members to give up on the controller.
        time.sleep(2 * WINDOW)

        assert site.messages() - messages == {("unheard", "dead"): 1}
        assert site.stall_events() == events
        assert site.attempts() == [1]
        assert kept_of(site.incidents()) == kept_of(incidents)
        assert len(site.ask("incidents", "--json")) == len(incidents)
        viewer = namespace.kubeconfig_with_role("view")
        verdicts = {one["workload"]["pod"]: one for one in site.ask("status", "--json", kubeconfig=viewer)}
        assert [verdicts["locked"][key] for key in ("status", "since")] == ["stalled", stall["since"]]
        # Steps travel on the agent's Lease, and so come with a renewal.
        site.wait_for(lambda: 99999 in site.totals_of_steps(viewer), "the healthy job's steps")
        assert site.log("agent").count('"pod":"healthy"') <= 3
        assert namespace.get("configmap/poll-pipeline-agents")
        assert namespace.run("poll-pipeline", "incidents", "--totals", kubeconfig=viewer).returncode == 0

        messages = site.messages()
        site.open("again")
        namespace.kubectl("delete", "pod", "locked", "ring-0", "ring-1", "--wait=false")
        assert site.wait_for_ending("retried")["type"] == "Complete"
        assert site.attempts() == [2]
        site.wait_for(lambda: site.open_incidents() == ["later"], "the old incidents to end")
        site.wait_for(lambda: site.messages()["later", "stalled"], "the new gang's message")
        stalls = {
            job: count for (job, status), count in (site.messages() - messages).items() if status == "stalled"
        }
        assert stalls == {"later": 1, "retried": 1}
        totals = json.loads(namespace.run("poll-pipeline", "incidents", "--totals").stdout)
        assert totals["lost"] > 0
        # A verdict may say that a release for one namespace can't look for dcgm-exporter in others.
        logged = (site.log("controller") + site.log("agent")).lower().splitlines()
        assert [line for line in logged if "forbidden" in line and not line.startswith('{"schema"')] == []


def kept_of(incidents):
    fields = "owner", "cause", "stopped_at", "found_at", "ending", "ended_at"
    return {uid: [one.get(field) for field in fields] for uid, one in incidents.items()}
