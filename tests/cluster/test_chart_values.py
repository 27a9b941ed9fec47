"""Helm refuses the values that would crash the pods, and no others. And the chart as a dependency."""

import json
import shlex
import shutil

import pytest

from poll_pipeline.model.sample import Role
from poll_pipeline.settings import Settings
from poll_pipeline.verdict import Signal
from tests.cluster.chart import CHART, one, render
from tests.cluster.harness.host import ClusterError
from tests.deploy.values import PLACES, SAMPLES, pods_accept, values_with
from tests.support.roles import identity

DEFAULTS = Settings()
TEST_PODS = ("--skip-tests=false", "--show-only=templates/tests/verdicts.yaml")


def helm_accepts(client, values):
    return client.run("helm", "template", CHART, "--values=-", input=json.dumps(values)).returncode == 0


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("settings.stall_after", "soon"),
        ("settings.stall_after", "0.5s"),
        ("settings.interval", "23h 61min"),
        ("settings.gpu_floor", "100"),
        ("settings.cpu_floor_min", DEFAULTS.cpu_floor_max + 0.001),
        ("settings.cpu_floor_min", " 0.7"),
        ("settings.cpu_floor_max", DEFAULTS.cpu_floor_min - 0.001),
        ("settings.phase_windows", {"download": "10ms"}),
        ("settings.phase_pattern", r"\(phase\) [(](?:a)"),
        ("settings.phase_pattern", 0),
        ("settings.ignore_log_patterns", ["fine", "(?!lookahead)"]),
        ("settings.failure_patterns", "NaN\nx*"),
        ("settings.log_globs", "rank-{0,1}.log"),
        ("settings.signals_off", list(Signal)),
        ("settings.pod_labels", "team=vision"),
        ("settings.webhook_routes", [{"name": "ml", "namespaces": ["ml"]}]),
        ("settings.webhook_routes", [{"name": "ml", "url": "http://127.0.0.1/"}]),
        ("settings.webhook_routes", [{"name": "ml", "url": "http://127.0.0.1/", "labels": {"team": "a"}}]),
        ("settings.webhook_routes", [{"name": "ml", "url": "http://127.0.0.1/", "namespaces": "ml"}] * 2),
        ("recovery.herd.share", "1.5"),
        ("recovery.herd.windw", "5m"),
    ],
)
def test_helm_refuses_by_name_what_would_crash_the_pods(cluster, place, value):
    assert not pods_accept(place, value)
    with pytest.raises(ClusterError, match=place.rpartition(".")[2]):
        render(cluster, values_with(place, value))


@pytest.mark.parametrize(
    ("capabilities", "webhook", "accepted"),
    [
        ({"add": ["CHOWN", "DAC_OVERRIDE"]}, True, False),
        ({"drop": ["NET_RAW"]}, True, False),
        ({"add": ["CHOWN", "DAC_OVERRIDE"]}, False, True),
        ({"add": ["CHOWN"]}, True, True),
        ({"add": ["SYS_PTRACE", "DAC_READ_SEARCH"]}, True, True),
    ],
)
def test_helm_refuses_a_root_sidecar_whose_webhook_its_trainer_could_read(
    cluster, capabilities, webhook, accepted
):
    context = {"runAsNonRoot": False, "runAsUser": 0, "capabilities": capabilities}
    settings = {"webhook_url": "http://127.0.0.1/hook"} if webhook else {}
    assert (
        helm_accepts(cluster, {"mode": "sidecar", "securityContext": context, "settings": settings})
        == accepted
    )


def test_helm_takes_values_in_every_form_that_the_pods_do(cluster):
    settings = {
        "stall_after": "1h 30min",
        "interval": "100ms",
        "cpu_floor_min": str(DEFAULTS.cpu_floor_max),
        "phase_windows": ["download=1h", "load=90"],
        "phase_pattern": r"\(([^)(]+)\)(?:a|b)",
        "progress_pattern": "step (\\d+)\n",
        "failure_patterns": "[Nn]a[Nn]\nloss=inf",
        "signals_off": list(Signal)[1:],
        "log_globs": ["rank-{0,1}.log"],
        "stacks": "off",
        "match": "",
        "container": None,
        "dcgm_url": "http://[fd00::1]:9400/metrics",
    }
    assert [name for name, value in settings.items() if not pods_accept(f"settings.{name}", value)] == []
    assert render(cluster, {"settings": settings, "recovery": {"herd": {"share": "0.5", "enabled": "no"}}})


@pytest.mark.parametrize("host", ["$(HOST_IP)", "[$(HOST_IP)]"])
def test_the_way_to_the_nodes_exporter_is_left_for_the_kubelet_to_fill_in(cluster, host):
    url = f"http://{host}:9400/metrics"
    assert json.dumps(url) in json.dumps(render(cluster, {"settings": {"dcgm_url": url}}))


@pytest.mark.extended
@pytest.mark.parametrize("place", PLACES)
def test_helm_and_the_pods_agree_on_every_sample(cluster, place):
    differing = (v for v in SAMPLES if helm_accepts(cluster, values_with(place, v)) != pods_accept(place, v))
    assert list(differing) == []


def parent_chart(directory, **dependency):
    shutil.copytree(CHART, directory / "charts" / "poll-pipeline")
    dependencies = [{"name": "poll-pipeline", "version": "*", **dependency}]
    chart = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": dependencies}
    (directory / "Chart.yaml").write_text(json.dumps(chart))
    return directory


def test_a_parent_chart_switches_it_with_enabled(cluster, tmp_path):
    parent = parent_chart(tmp_path, alias="watchdog", condition="watchdog.enabled")
    on = {"watchdog": {"enabled": True, "settings": {"stall_after": "1h"}}, "global": {"team": "a"}}
    assert one(render(cluster, on, chart=parent), "DaemonSet")
    assert render(cluster, {"watchdog": {"enabled": False}}, chart=parent) == []


def test_a_switch_that_is_wired_to_nothing_is_refused(cluster, tmp_path):
    with pytest.raises(ClusterError, match=r"condition: poll-pipeline\.enabled"):
        render(cluster, {"poll-pipeline": {"enabled": False}}, chart=parent_chart(tmp_path))


@pytest.mark.parametrize(
    ("values", "version", "expected"),
    [
        ({}, "1.30.0-eks-1", True),
        ({"mode": "exec", "watchNamespace": "*"}, "1.34.0", True),
        ({}, "1.29.9", False),
        ({"watchNamespace": "ml"}, "1.34.0", False),
        ({"serviceAccount": {"create": False, "name": "shared"}}, "1.34.0", False),
        ({"admissionPolicy": {"enabled": False}}, "1.34.0", False),
    ],
)
def test_the_admission_policy_comes_with_a_cluster_role_where_the_api_has_it(
    cluster, values, version, expected
):
    kinds = {found["kind"] for found in render(cluster, values, f"--kube-version={version}")}
    assert ("ValidatingAdmissionPolicyBinding" in kinds) is expected


def test_an_agent_takes_the_programs_of_helm_test_for_work_and_not_for_its_own(namespace):
    containers = [pod["spec"]["containers"][0] for pod in render(namespace, {}, *TEST_PODS)]
    roles = [identity(shlex.join(each["command"] + each["args"])).role for each in containers]
    assert roles == [Role.WORK] * 2


def test_the_pods_of_helm_test_meet_any_selector(namespace):
    selector = "a in (x,y),b,!c,d!=e,example.com/f==1,g notin (h),i="
    pods = render(namespace, {"selector": selector}, *TEST_PODS)
    chosen = namespace.kubectl(
        "create",
        "--dry-run=server",
        "--filename=-",
        f"--selector={selector}",
        input="".join(map(json.dumps, pods)),
    )
    assert len(chosen.splitlines()) == len(pods) == 2
