"""A real Prometheus and Alertmanager, set up from the chart's PodMonitor and PrometheusRule as the Operator would."""

import json
import secrets
import time
from contextlib import contextmanager

from pydantic.alias_generators import to_snake

from tests.cluster.chart import is_running, one
from tests.cluster.client import POLL_SECONDS
from tests.cluster.harness import tools
from tests.cluster.web import fetch
from tests.support.processes import Sessions

OPERATOR_VALUES = {"podMonitor": {"enabled": True, "interval": "2s"}, "prometheusRule": {"enabled": True}}


class Monitoring:
    def __init__(self, cluster, sessions, directory):
        self._cluster, self._sessions, self._directory = cluster, sessions, directory
        self._monitors = []
        # An address of their own, so that their usual ports are free.
        host = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
        self.prometheus, self.alertmanager = f"{host}:9090", f"{host}:9093"

    def query(self, expression):
        answer = fetch(self._cluster, f"http://{self.prometheus}/api/v1/query", query=expression)
        return json.loads(answer)["data"]["result"] if answer else []

    def alerts(self, **labels):
        """The labels of each alert that fires in Alertmanager and has `labels`."""
        answer = fetch(self._cluster, f"http://{self.alertmanager}/api/v2/alerts")
        assert answer is not None, "Alertmanager does not answer"
        return [alert["labels"] for alert in json.loads(answer) if labels.items() <= alert["labels"].items()]

    def wait_for(self, condition, what, timeout=180):
        return self._sessions.wait_for(lambda: condition() or time.sleep(POLL_SECONDS), what, timeout)

    def discover(self):
        """Point Prometheus at the pods that the PodMonitors select now. Debian's build can't find pods itself."""
        for index, monitor in enumerate(self._monitors):
            selector = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
            namespace = monitor["metadata"]["namespace"]
            found = self._cluster.get("pods", f"--namespace={namespace}", f"--selector={selector}")
            pods = filter(is_running, found["items"] if found else [])
            port = monitor["spec"]["podMetricsEndpoints"][0]["port"]
            _write(self._targets_file(index), [target for pod in pods for target in _targets(pod, port)])

    def start(self, releases, *, openshift, alertmanager):
        directory = self._directory
        rendered = [release.render(**OPERATOR_VALUES) for release in releases]
        self._monitors = [one(objects, "PodMonitor") for objects in rendered]
        self.discover()
        prometheus = {
            "global": {"evaluation_interval": "2s"},
            "rule_files": [_write(directory / "rules.yaml", one(rendered[0], "PrometheusRule")["spec"])],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [self.alertmanager]}]}]},
            "scrape_configs": [
                _scrape_config(monitor, self._targets_file(index), openshift)
                for index, monitor in enumerate(self._monitors)
            ],
        }
        alertmanager = alertmanager or {"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}
        flags = [f"--storage.path={directory / 'alerts'}", "--cluster.listen-address="]
        self._run("prometheus-alertmanager", self.alertmanager, alertmanager, *flags)
        self._run("prometheus", self.prometheus, prometheus, f"--storage.tsdb.path={directory / 'data'}")

    def _targets_file(self, index):
        return self._directory / f"targets-{index}.json"

    def _run(self, program, address, config, *flags):
        file = _write(self._directory / f"{program}.yaml", config)
        command = self._cluster.command(
            program, f"--config.file={file}", f"--web.listen-address={address}", *flags
        )
        self._sessions.start(command, self._directory / f"{program}.log")
        self.wait_for(lambda: fetch(self._cluster, f"http://{address}/-/ready"), program)


@contextmanager
def monitored(cluster, directory, *releases, openshift=False, alertmanager=None):
    """Scrape the releases' running pods, and evaluate the first one's rules. `alertmanager` is its configuration."""
    tools.install(["prometheus", "prometheus-alertmanager"])
    with Sessions() as sessions:
        monitoring = Monitoring(cluster, sessions, directory)
        monitoring.start(releases, openshift=openshift, alertmanager=alertmanager)
        yield monitoring


def _scrape_config(monitor, targets_file, openshift):
    """OpenShift's user monitoring sets overrideHonorLabels, and enforcedNamespaceLabel, which has the last word."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    namespace = monitor["metadata"]["namespace"]
    enforced = [{"targetLabel": "namespace", "replacement": namespace}] if openshift else []
    return {
        "job_name": namespace,
        "honor_labels": endpoint["honorLabels"] and not openshift,
        "scrape_interval": endpoint["interval"],
        "file_sd_configs": [{"files": [str(targets_file)], "refresh_interval": "2s"}],
        "relabel_configs": _relabel_configs(endpoint["relabelings"] + enforced),
        "metric_relabel_configs": _relabel_configs(endpoint["metricRelabelings"] + enforced),
    }


def _relabel_configs(steps):
    return [{to_snake(key): value for key, value in step.items()} for step in steps]


def _targets(pod, port_name):
    # The Operator labels each target so, which is what honorLabels must prevail over.
    labels = {"namespace": pod["metadata"]["namespace"], "pod": pod["metadata"]["name"]}
    for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
        for port in container.get("ports", ()):
            if port["name"] == port_name:
                address = f"{pod['status']['podIP']}:{port['containerPort']}"
                yield {"targets": [address], "labels": labels | {"container": container["name"]}}


def _write(file, document):
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(document))
    return str(partial.replace(file))
