"""The controller's fleet on its routes and its page, and its way into agents whose verdicts are closed."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from poll_pipeline.controller.incident_reader import IncidentReader
from poll_pipeline.controller.served import ServedFleet
from poll_pipeline.daemon.access import Gatekeeper
from poll_pipeline.daemon.controller_key import KnownControllers
from poll_pipeline.daemon.http import Routes
from poll_pipeline.daemon.messages import Request
from poll_pipeline.kube.client import ApiError
from poll_pipeline.kube.key_hashes import add_key_hash, read_key_hashes
from poll_pipeline.web.jobs import jobs_of
from tests.agent.made_up import verdict
from tests.controller.rig import HOME, MadeUpApi, Rig, pod_path, stalled, working
from tests.support.receiver import get
from tests.support.waiting import wait_for
from tests.web.made_up import bad_night

GPUS = {
    "containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": "4"}}}],
    "nodeName": "node-1",
}
OWNED = {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "train", "controller": True}]}


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def served(rig):
    return ServedFleet(rig.reconciler, lambda _: None, None)


def test_a_gang_is_one_job_and_answers_to_its_name_and_its_owners(rig):
    agent = rig.agent("one")
    for name, said in {"a": stalled("a"), "b": stalled("b", "stopped")}.items():
        rig.add_pod(name, **{"poll-pipeline/gang": "ring"})
        rig.api.patch(pod_path(name), {"metadata": OWNED, "spec": GPUS})
        agent.say(said)
    rig.until(lambda: any(gang.culprit for gang in rig.reconciler.snapshot.gangs))
    (job,) = jobs_of(served(rig).pods())
    assert (job.name, job.culprit.name, job.gpus_at_stake) == ("ring", "b", 8)
    routes = Routes(served(rig), CollectorRegistry(), bool, bool)
    found = (routes(Request(f"/verdicts?owner={owner}")).body for owner in ("ring", "job/train", "Job/other"))
    assert [len(json.loads(body)) for body in found] == [2, 2, 0]


def test_a_job_that_has_replaced_its_failed_pod_is_running(rig):
    agent = rig.agent("one")
    ended = {"name": "main", "state": {"terminated": {"exitCode": 1, "finishedAt": "2026-01-01T01:00:00Z"}}}
    for name, hour in {"first": "00", "second": "02"}.items():
        rig.add_pod(name)
        created = {"creationTimestamp": f"2026-01-01T{hour}:00:00Z"}
        rig.api.patch(pod_path(name), {"metadata": OWNED | created, "spec": GPUS})
    rig.api.patch(
        pod_path("first"), {"metadata": {}, "status": {"phase": "Failed", "containerStatuses": [ended]}}
    )
    agent.say(verdict("dead", "exit-code", "first"))
    agent.say(working("second"))
    rig.until_served("first", "dead", "exit-code")
    (job,) = jobs_of(served(rig).pods())
    assert (job.verdict.status, job.gpus, job.gpus_at_stake) == ("running", 4, 0)


def test_the_page_counts_an_init_containers_gpus_as_the_metrics_do(rig):
    rig.add_pod("trainer")
    spec = GPUS | {"initContainers": [{"name": "convert", "resources": {"limits": {"nvidia.com/gpu": "8"}}}]}
    rig.api.patch(pod_path("trainer"), {"metadata": {}, "spec": spec})
    rig.agent("one").say(working("trainer"))
    rig.until_served("trainer", "running", "logging")
    assert [pod.gpus for pod in served(rig).pods()] == [8]


@pytest.mark.parametrize("closed", [False, True])
def test_the_controller_gets_whole_verdicts_and_nobody_else_does(rig, closed):
    agent = rig.agent("closed")
    gatekeeper = Gatekeeper(close_verdicts=closed, from_controller=KnownControllers(rig.api, HOME).sent)
    routes = replace(agent.routes, gatekeeper=gatekeeper, look=lambda *_: None)
    agent.routes = lambda request: routes(replace(request, peer="10.0.0.7"))
    rig.add_pod("trainer")
    agent.say(said := replace(stalled("trainer"), summary="It waits in save (train.py:8).", restarts=2))
    rig.until_served("trainer", "stalled", "no-progress")
    assert rig.reconciler.verdict("ml", "trainer") == said

    key = agent.requests[-1].headers["authorization"]
    assert key.split()[1] not in json.dumps(rig.api.objects)
    (on_the_lease,) = read_key_hashes(rig.api, HOME)
    rig.api.down = True
    tries = [
        ("/verdicts", key),
        ("/stacks/ml/trainer", key),
        ("/verdicts", f"Controller {on_the_lease}"),
        ("/verdicts", ""),
    ]
    assert [get(agent.server.port, path, {"Authorization": sent})[0] for path, sent in tries] == [
        200,
        401,
        401,
        401 if closed else 200,
    ]


def test_old_keys_leave_the_lease():
    api, now = MadeUpApi(), time.time()
    add_key_hash(api, HOME, "expired", now - 1)
    add_key_hash(api, HOME, "0", now + 100)
    assert set(read_key_hashes(api, HOME)) == {"0"}
    for number in range(1, 40):
        add_key_hash(api, HOME, str(number), now + 100 + number)
    assert set(read_key_hashes(api, HOME)) == set(map(str, range(8, 40)))


def test_incidents_are_read_once_for_many_pages_and_kept_without_their_evidence():
    incident, reads = bad_night().recorded[0], []
    stored = {
        "metadata": {"namespace": incident.namespace, "name": incident.name},
        "spec": incident.to_dict(),
    }

    def get(path, _):
        if path.endswith("/gpubills"):
            raise ApiError(403, "no")
        return reads.append(path) or {"items": [stored], "metadata": {}}

    reader = IncidentReader(SimpleNamespace(get=get), None)
    (brief,) = wait_for(lambda: reader.listing().incidents, "the incidents")
    assert (brief.summary, brief.stacks, brief.series, len(reads)) == (incident.summary, (), None, 1)
    assert "the bills cannot be read" in reader.listing().problem
    assert reader.whole(incident.namespace, incident.name) == incident


@pytest.mark.parametrize(("status", "said"), [(404, "are off"), (403, "are off"), (0, "cannot be read now")])
def test_incidents_that_cannot_be_read_are_not_shown_as_none(status, said):
    def refuse(*_):
        raise ApiError(status, "no")

    reader = IncidentReader(SimpleNamespace(get=refuse), None)
    wait_for(lambda: said in reader.listing().problem, "the problem to be told")
