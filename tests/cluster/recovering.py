"""What the recovery scenarios are made of: light jobs that stall when told to, and controllers to watch them."""

import json
import os
import signal
import time

from tests.cluster.client import POLL_SECONDS
from tests.cluster.manifests import BUSYBOX, job
from tests.cluster.web import fetch
from tests.support.receiver import series
from tests.support.stream import VerdictStream
from tests.support.waiting import wait_for

PATIENCE = 420
SETTINGS = {"stall_after": 6, "interval": 1, "probe_timeout": 60}
POLICY = {
    "enabled": True,
    "retry_after": 2,
    # Longer than any scenario, so that only a replacement's end, or its stall, ends a plan.
    "settle": "1h",
    "herd": {"enabled": False},
    "storm": {"stagger": 1},
    "oscillation": {"warm_up": 0, "back_off": 0},
}
OPT_IN = {"poll-pipeline/recover": "true"}
IGNORE_DISRUPTIONS = {
    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
}

WORK_UNTIL = "until [ -e /shared/{} ]; do echo step $((i += 1)); sleep 1; done"
# A stopped process is the cheapest stall of high confidence.
STOP = "sh -c 'kill -STOP $$$$' & wait"
STALL = f"{WORK_UNTIL.format('stall')}; {STOP}"
WAIT_FOR_A_PEER = f"{WORK_UNTIL.format('stall')}; mkfifo /tmp/peer; cat /tmp/peer & wait"


def first_time(name, script):
    """A script that a replacement skips, so that it ends well."""
    return f"if mkdir /shared/tried-{name}; then {script}; exit 1; fi; echo resumed"


class Stage:
    """A namespace, and the label by which an agent finds its pods."""

    def __init__(self, namespace, labels):
        self.namespace, self.labels = namespace, labels

    def pod(self, name, script, *, annotations=OPT_IN, labels=None, watched=True, **options):
        labels = (self.labels if watched else {}) | {"app": name} | (labels or {})
        return self.namespace.pod(
            name, script, image=BUSYBOX, annotations=annotations, labels=labels, **options
        )

    def job(self, name, script, job_spec=None, **options):
        return job(
            self.pod(name, script, **options), **{"podFailurePolicy": IGNORE_DISRUPTIONS} | (job_spec or {})
        )

    def begin(self, pods, *objects):
        """Apply the objects, and return their pods once an agent has seen each at work."""
        self.namespace.apply(*objects)

        def at_work():
            found = self.namespace.pods("app")
            watched = [pod for pod in found if self.labels.items() <= pod["metadata"]["labels"].items()]
            running = sum(pod["status"]["phase"] == "Running" for pod in found) == pods
            return running and all(published(pod).get("status") == "running" for pod in watched) and found

        return self.wait_for(at_work, "the pods to be seen at work")

    def open(self, gate):
        (self.namespace.shared / gate).touch()

    def wait_for(self, condition, what):
        """For a condition that costs a kubectl process."""
        return wait_for(lambda: condition() or time.sleep(5 * POLL_SECONDS), what, PATIENCE)

    def wait_for_ending(self, name):
        def ending():
            conditions = self.namespace.get(f"job/{name}")["status"].get("conditions", ())
            return next((found for found in conditions if found["type"] in ("Complete", "Failed")), None)

        return self.wait_for(ending, f"the Job {name} to end")

    def untouched(self, pods):
        """The `app` labels of those of `pods` that still run."""
        now = {pod["metadata"]["uid"]: pod for pod in self.namespace.pods("app")}
        kept = filter(None, (now.get(pod["metadata"]["uid"]) for pod in pods))
        return sorted(
            pod["metadata"]["labels"]["app"]
            for pod in kept
            if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
        )

    def events(self):
        found = (self.namespace.get("events") or {"items": []})["items"]
        return [event for event in found if event["reason"].startswith("Recovery")]


def published(pod):
    return json.loads(pod["metadata"].get("annotations", {}).get("poll-pipeline/verdict", "{}"))


class Controller(VerdictStream):
    """Runs on the cluster's network for one stage, and trusts the agents of the namespace `home`."""

    def __init__(self, cluster, home, stage, policy, takeover_after=30):
        self._cluster, self._home, self._name = cluster, home, stage.namespace.name
        file = stage.namespace.shared.parent / "policy.yaml"
        file.write_text(json.dumps(POLICY | policy))
        ((label, value),) = stage.labels.items()
        settings = SETTINGS | {"takeover_after": takeover_after}
        variables = {f"POLL_PIPELINE_{name.upper()}": str(value) for name, value in settings.items()}
        command = stage.namespace.command(
            *("poll-pipeline", "controller", "--listen=127.0.0.1:0", f"--selector={label}={value}"),
            *(f"--policy={file}", f"--recovery-state={self._name}"),
        )
        super().__init__(command, env=os.environ | variables | {"POD_NAMESPACE": home.name})

    @property
    def decisions(self):
        return self.verdicts

    def wait_until_leading(self):
        wait_for(lambda: '"leading"' in self.stderr or self.exit_code is not None, "a leader", PATIENCE)
        assert self.exit_code is None, self.stderr

    def wait_for_decision(self, reason, owner):
        def wanted(decision):
            return (decision["reason"], decision["owner"]) == (reason, owner)

        return self.wait_for(wanted, f"the decision {reason} on {owner}", PATIENCE)

    def kill(self):
        self.stop(signal.SIGKILL)

    def metric(self, name):
        port = next(line["port"] for line in map(json.loads, self.stderr.splitlines()) if "port" in line)
        return series(fetch(self._cluster, f"http://127.0.0.1:{port}/metrics"), name)

    def attempts(self):
        stored = json.loads(self._home.get(f"configmap/{self._name}")["data"]["state.json"])
        return {key.partition("/")[2]: record["count"] for key, record in stored["attempts"].items()}
