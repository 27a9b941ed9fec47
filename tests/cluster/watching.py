"""Runs poll-pipeline against many pods at once, and picks out each pod's verdicts."""

import itertools
import json
import time
from datetime import datetime

from tests.cluster.manifests import BUSYBOX
from tests.support.stream import VerdictStream
from tests.support.waiting import wait_for

WINDOW = 10
INTERVAL = 1
STALLS = ("stalled", "transfer-wedged")
# Every wait is for a condition, so a long limit costs time only when a test fails.
PATIENCE = 150
SERVER_PORT = 8080


def time_of(verdict):
    return datetime.fromisoformat(verdict["time"]).timestamp()


def outline(verdict):
    return verdict["status"], verdict["reason"]


def was_probed(verdict):
    return verdict["evidence"]["cpu"]["cores"] is not None


def settings(**values):
    """Annotations that give one pod settings of its own."""
    return {f"poll-pipeline/{name.replace('_', '-')}": str(value) for name, value in values.items()}


def after(gate):
    """Shell that waits until a test opens `gate`."""
    return f"until [ -e /shared/{gate} ]; do sleep 0.5; done"


def open_gate(namespace, gate):
    (namespace.shared / gate).touch()


def shell_pod(namespace, name, script, **options):
    return namespace.pod(name, script, image=BUSYBOX, **options)


def start_all(namespace, *pods):
    """Like Namespace.start, with one look at all the pods in place of one at each. Init containers count."""

    def has_started(pod):
        statuses = pod["status"].get("initContainerStatuses") or pod["status"].get("containerStatuses", ())
        return any("containerID" in status for status in statuses)

    def all_started():
        time.sleep(0.5)
        return names <= {pod["metadata"]["name"] for pod in namespace.pods() if has_started(pod)}

    names = {pod["metadata"]["name"] for pod in pods}
    namespace.apply(*pods)
    wait_for(all_started, f"the pods {sorted(names)} to start", 2 * PATIENCE)


def start_server(namespace):
    """Start the far end of the workloads' transfers, and return its address."""
    command = f"exec python3 /workloads/server.py --bind 0.0.0.0 --port {SERVER_PORT} --marks /shared/marks"
    pod = namespace.start(namespace.pod("server", f"umask 0; {command}"))["server"]
    wait_for(lambda: namespace.kubectl("logs", "server"), "the server to listen", PATIENCE)
    return f"{pod['status']['podIP']}:{SERVER_PORT}"


def workload(program, server="", label="workload", gate="go"):
    """The words that run a program of tests/workloads, such as "wedges.py wedged-tls"."""
    options = f"--window {WINDOW} --dir /tmp --label {label} --marks /shared/marks --gate /shared/{gate}"
    return f"python3 /workloads/{program} {options} --server={server}".split()


def _command_line(namespace, command, arguments, probe_timeout):
    # A starved node answers slowly, and only the tests of hung probes need a timeout to pass.
    timing = f"--stall-after={WINDOW}", f"--interval={INTERVAL}"
    timeout = f"POLL_PIPELINE_PROBE_TIMEOUT={probe_timeout}"
    state = f"POLL_PIPELINE_STATE_DIR={'' if command == 'watch' else namespace.shared.parent / 'state'}"
    return "env", timeout, state, "poll-pipeline", command, "--json", *timing, *map(str, arguments)


def run(namespace, command, *arguments, kubeconfig=None, probe_timeout=60):
    """Run a command to its end. The result's `by_pod` holds the last object printed for each pod."""
    words = _command_line(namespace, command, arguments, probe_timeout)
    result = namespace.run(*words, kubeconfig=kubeconfig, timeout=PATIENCE)
    assert "Traceback" not in result.stderr, result.stderr
    result.by_pod = {found["workload"]["pod"]: found for found in map(json.loads, result.stdout.splitlines())}
    return result


def mends(report, signal):
    """What one report of `doctor` suggests for a signal, as one text."""
    return "\n".join(note["mend"] for note in report["signals"] if note["signal"] == signal)


class Watch(VerdictStream):
    def __init__(self, namespace, *arguments, kubeconfig=None, probe_timeout=60):
        words = _command_line(namespace, "watch", arguments, probe_timeout)
        super().__init__(namespace.command(*words, kubeconfig=kubeconfig))

    def of(self, pod):
        return [verdict for verdict in self.verdicts if verdict["workload"]["pod"] == pod]

    def until(self, pod, condition=bool, *, since=None, **fields):
        """The pod's first verdict, later than the verdict `since`, that meets `condition` and has `fields`."""

        def matches(verdict):
            return (
                verdict["workload"]["pod"] == pod
                and fields.items() <= verdict.items()
                and (since is None or time_of(verdict) > time_of(since))
                and condition(verdict)
            )

        try:
            return self.wait_for(matches, f"a verdict on {pod} {fields or ''}", PATIENCE)
        except (TimeoutError, AssertionError) as error:
            error.add_note(self.story(pod))
            raise

    def first_stall(self, pod, since=None):
        return self.until(pod, lambda verdict: verdict["status"] in STALLS, since=since)

    def stall_after_transfer(self, pod):
        """Any earlier stall is of the wait at the gate, which a slow start can stretch past a window."""
        moving = self.until(pod, lambda verdict: verdict["evidence"]["network"]["state"] == "advancing")
        return self.first_stall(pod, since=moving)

    def span(self, first, seconds):
        """The verdicts on the pod of `first`, from that one until `seconds` have passed."""
        pod, start = first["workload"]["pod"], time_of(first)
        last = self.until(pod, lambda verdict: time_of(verdict) >= start + seconds)
        return [verdict for verdict in self.of(pod) if start <= time_of(verdict) <= time_of(last)]

    def story(self, pod):
        """Each change of verdict, for a failure's message."""
        firsts = (next(same) for _, same in itertools.groupby(self.of(pod), outline))
        changes = [f"{v['time']} {outline(v)} {v['confidence']}: {v['summary']}" for v in firsts]
        return "\n".join([*changes, f"last: {self.of(pod)[-1:]}"])
