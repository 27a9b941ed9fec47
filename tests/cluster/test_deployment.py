"""The image, installed by the chart in each mode, under a real Prometheus and Alertmanager."""

import json
import statistics
from datetime import datetime
from itertools import pairwise

import pytest

from tests.cluster.chart import CHART
from tests.cluster.deployment import MODES, PATIENCE, PROBE_TIMEOUT, WINDOW, staged

FOUNDING = {"status": "transfer-wedged", "reason": "close-wait-unread", "confidence": "high"}
each_mode = pytest.mark.parametrize("mode", MODES)
each_shared_agent = pytest.mark.parametrize("mode", ["node", "exec"])

# The first test also builds the image, perhaps with no layer cached.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def context(cluster, image, tmp_path_factory):
    with staged(cluster, image, tmp_path_factory.mktemp("deployment")) as context:
        yield context


@pytest.fixture
def site(context, mode):
    return context.sites[mode]


def time_of(verdict):
    return datetime.fromisoformat(verdict["time"]).timestamp()


def watch_on(site, pod, first, seconds):
    """The verdicts from `first` on, once they span `seconds`."""
    site.wait_for_verdict(pod, lambda verdict: time_of(verdict) >= time_of(first) + seconds)
    return [verdict for verdict in site.verdicts(pod) if time_of(verdict) >= time_of(first)]


def events(site, pod):
    found = site.namespace.get("events", f"--field-selector=involvedObject.name={pod}") or {"items": []}
    return [event for event in found["items"] if event["source"].get("component") == "poll-pipeline"]


def last_word_of_sidecar(namespace, job):
    lines = namespace.kubectl("logs", f"job/{job}", "--container=poll-pipeline").splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"schema"')][-1]


@each_mode
def test_the_founding_incident_is_wedged_at_high_confidence(site):
    verdict = site.wait_for_verdict("wedged", **FOUNDING)
    assert [(socket["state"], socket["rx_queue"]) for socket in verdict["evidence"]["sockets"]] == [
        ("CLOSE_WAIT", 25)
    ]


@each_mode
@pytest.mark.parametrize(("pod", "reason"), [("downloading", "transferring"), ("computing", "cpu-bound")])
def test_the_look_alikes_beside_it_keep_running(site, pod, reason):
    began = site.wait_for_verdict(pod, lambda verdict: verdict["evidence"]["network"]["state"] == "advancing")
    verdicts = watch_on(site, pod, began, 2 * WINDOW)
    # A probe that times out on a loaded machine is honestly unknown.
    assert {verdict["status"] for verdict in verdicts} <= {"running", "unknown"}
    silent_since = time_of(began) + 2 * WINDOW
    site.wait_for_verdict(
        pod, lambda verdict: time_of(verdict) > silent_since, status="running", reason=reason
    )


@pytest.mark.parametrize("pod", ["no-shell", "host-network"])
def test_node_mode_sees_a_wedge_without_a_shell_and_past_a_busy_neighbour(context, pod):
    verdict = context.sites["node"].wait_for_verdict(pod, **FOUNDING)
    assert verdict["evidence"]["network"]["state"] == "flat"


def test_scrapes_of_the_sidecar_are_not_the_trainers_traffic(context):
    site = context.sites["sidecar"]
    verdicts = watch_on(site, "wedged", site.wait_for_verdict("wedged", **FOUNDING), WINDOW / 3)
    assert "running" not in {verdict["status"] for verdict in verdicts}
    scraped = f'up{{job="poll-pipeline", namespace="{site.namespace.name}", pod="wedged"}} == 1'
    context.monitoring.wait_for(lambda: context.monitoring.query(scraped), "a scrape of the sidecar")


@each_shared_agent
def test_the_charts_roles_let_an_agent_publish(site):
    site.wait_for_verdict("wedged", **FOUNDING)
    site.namespace.wait_for(
        "pod/wedged",
        lambda pod: (
            "close-wait-unread" in pod["metadata"].get("annotations", {}).get("poll-pipeline/verdict", "")
        ),
    )
    site.wait_for(
        lambda: any(event["reason"] == "TransferWedged" for event in events(site, "wedged")), "an Event"
    )
    site.wait_for(lambda: site.namespace.kubectl("get", "leases", "--output=name"), "a Lease")
    (agent,) = site.release.agents()
    assert "forbidden" not in site.namespace.kubectl("logs", agent["metadata"]["name"]).lower()


def test_the_example_job_passes_the_restricted_level_and_completes(context):
    namespace = context.example.namespace
    name = namespace.kubectl("get", "jobs", "--output=jsonpath={.items[0].metadata.name}")
    namespace.wait_for(f"job/{name}", lambda job: job["status"].get("succeeded"), "success", PATIENCE)
    assert last_word_of_sidecar(namespace, name)["status"] == "done"


def test_the_sidecar_publishes_its_trainers_exit_code(context):
    namespace = context.sites["sidecar"].namespace
    namespace.wait_for("job/failing", lambda job: job["status"].get("failed"), "failure", PATIENCE)
    verdict = last_word_of_sidecar(namespace, "failing")
    assert (verdict["status"], verdict["last_exit"]["code"]) == ("dead", 3)


@each_mode
def test_probing_leaves_sockets_and_files_as_they_were(site):
    seen = site.wait_for_verdict("witness", lambda verdict: verdict["evidence"]["sockets"])
    watch_on(site, "witness", seen, WINDOW)
    (site.namespace.shared / "late-gate").touch()

    def testimony():
        return site.namespace.kubectl("logs", "witness", "--container=main").partition("\n")[2]

    report = json.loads(site.wait_for(testimony, "the witness's report"))
    assert report["after"] == report["before"]
    assert (report["after"]["blocking"], report["after"]["directory"]) == (True, ["train.log"])


@each_shared_agent
def test_neither_a_hung_mount_nor_a_huge_glob_delays_the_other_pods(site):
    hung = site.wait_for_verdict(
        "hung-mount",
        lambda verdict: any(blind["signal"] == "outputs" for blind in verdict["evidence"]["blind"]),
    )
    site.wait_for_verdict("huge-glob", reason="logging")
    times = map(time_of, watch_on(site, "downloading", hung, 2 * PROBE_TIMEOUT))
    # An agent that waited for either would take the whole timeout over each tick.
    assert statistics.median(later - earlier for earlier, later in pairwise(times)) < PROBE_TIMEOUT


@each_shared_agent
def test_shell_characters_in_annotations_stay_text(site):
    watch_on(site, "shell-characters", site.wait_for_verdict("shell-characters", reason="logging"), WINDOW)
    assert not (site.namespace.shared / "canary").exists()
    (agent,) = site.release.agents()
    assert "canary" not in site.namespace.exec(agent["metadata"]["name"], "ls", "/state")
    site.wait_for(
        lambda: any(
            event["type"] == "Warning" and "stall-after" in event["message"]
            for event in events(site, "shell-characters")
        ),
        "a warning about the bad value",
    )


@each_shared_agent
def test_no_path_in_an_annotation_leads_out_of_its_container(site):
    def age(verdict):
        return verdict["evidence"]["outputs"]["age_seconds"]

    verdicts = watch_on(site, "ways-out", site.wait_for_verdict("ways-out", reason="logging"), WINDOW)
    assert {age(verdict) for verdict in verdicts} == {None}
    # The same annotation does find a file that is inside.
    (site.namespace.shared / "inside").touch()
    site.wait_for_verdict("ways-out", lambda verdict: age(verdict) is not None)


@each_shared_agent
def test_a_pattern_that_would_backtrack_for_ever_holds_nothing_up(site):
    first = site.wait_for_verdict("slow-regex", reason="logging")
    site.wait_for_verdict(
        "slow-regex", lambda verdict: time_of(verdict) > time_of(first) + WINDOW, reason="logging"
    )


@each_mode
def test_the_page_names_the_workload_and_not_the_agent(context, site):
    monitoring, namespace = context.monitoring, site.namespace.name
    page = {"alertname": "PollPipelineTransferWedged", "severity": "critical", "namespace": namespace}
    (alert,) = monitoring.wait_for(lambda: monitoring.alerts(**page, pod="wedged"), "the page")
    assert (alert["container"], alert["reason"]) == ("main", "close-wait-unread")
    paged = {alert["pod"] for alert in monitoring.alerts(namespace=namespace, severity="critical")}
    assert paged.isdisjoint({"downloading", "computing"})


def test_a_crash_whose_pod_is_deleted_at_once_still_alerts(context):
    site, monitoring = context.sites["node"], context.monitoring
    (site.namespace.shared / "crash").touch()
    site.namespace.kubectl("wait", "pod/crashing", "--for=jsonpath={.status.phase}=Failed", "--timeout=200s")
    site.namespace.kubectl("delete", "pod/crashing")
    death = {"alertname": "PollPipelineDied", "namespace": site.namespace.name, "pod": "crashing"}
    monitoring.wait_for(lambda: monitoring.alerts(**death), "the alert")
    # Had the alert come from a scrape just before the deletion, it would resolve now.
    deleted = datetime.now().timestamp()
    later = f'timestamp(poll_pipeline_last_death_timestamp_seconds{{pod="crashing"}}) > {deleted + 4}'
    monitoring.wait_for(lambda: monitoring.query(later), "a later scrape")
    assert monitoring.alerts(**death)


def test_every_query_of_the_dashboard_returns_data(context):
    (context.sites["node"].namespace.shared / "crash").touch()
    dashboard = (CHART / "files" / "dashboard.json").read_text()
    for variable, value in {
        "$namespace": ".*",
        "$pod": ".*",
        "$__rate_interval": "1m",
        "$__range": "1h",
    }.items():
        dashboard = dashboard.replace(variable, value)
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    assert queries
    for query in queries:
        context.monitoring.wait_for(
            lambda: any(series["value"][1] != "NaN" for series in context.monitoring.query(query)),  # noqa: B023
            f"data for {query}",
        )


# The tests below take parts of the scene away, so they come last.


def test_a_new_node_agent_neither_forgets_a_wedge_nor_announces_it_again(context):
    site = context.sites["node"]

    def announcements():
        return [event for event in events(site, "no-shell") if event["reason"] == "TransferWedged"]

    site.wait_for_verdict("no-shell", **FOUNDING)
    announced = site.wait_for(announcements, "the Event")
    before = site.verdicts("no-shell")[-1]
    # A probe that waits on the hung mount would keep the agent's pod from ending.
    site.namespace.kubectl("delete", "pod/hung-mount")
    (agent,) = site.release.agents()
    site.namespace.kubectl("delete", "pod", agent["metadata"]["name"])
    replaced = datetime.now().timestamp()
    site.follow_agents()
    context.monitoring.discover()
    after = site.wait_for_verdict("no-shell", lambda verdict: time_of(verdict) > replaced, **FOUNDING)
    assert after["since"] == before["since"]
    watch_on(site, "no-shell", after, WINDOW / 5)
    assert [event["message"] for event in announcements()] == [event["message"] for event in announced]


@pytest.mark.extended
def test_the_page_resolves_when_the_pod_goes(context):
    monitoring = context.monitoring
    for site in context.sites.values():
        wedged = {"namespace": site.namespace.name, "pod": "wedged"}
        monitoring.wait_for(lambda: monitoring.alerts(**wedged), "the page")  # noqa: B023
        site.namespace.kubectl("delete", "pod/wedged", "--wait=false")
    monitoring.wait_for(lambda: not monitoring.alerts(pod="wedged"), "the pages to resolve")
