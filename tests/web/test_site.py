"""What the page says, and to whom, over real HTTP. A caller from 127.0.0.2 stands for another pod."""

import shlex
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from poll_pipeline.kube.client import ApiError
from poll_pipeline.model.series import Series, Trace
from poll_pipeline.verdict import Signal, SignalState
from poll_pipeline.web.charts import chart_of
from poll_pipeline.web.source import JobPod
from tests.support.receiver import get
from tests.web.made_up import Document, bad_night, hung_gang, judged, serve

GANG, INCIDENT = "/jobs/research/jobset%2Fllama-70b", "/incidents/research/incident-0.3"


def review(token, namespace, pod):
    """A token is the name of the namespace in which it may get pods."""
    if token in ("expired", "in-an-outage"):
        raise ApiError(401 if token == "expired" else 0, "no")
    return token in ("admin", namespace)


@pytest.fixture
def fleet():
    return bad_night()


@pytest.fixture
def port(fleet):
    with closing(serve(fleet, review)) as server:
        yield server.port


def page(port, path):
    status, html = get(port, path)
    assert status == 200, html
    return Document(html)


def jobs(document):
    return [link.rpartition("%2F")[2] for link in document.links("/jobs/")]


def as_pod(port, path, token=None):
    return get(port, path, {"Authorization": f"Bearer {token}"} if token else {}, source="127.0.0.2")


def test_a_stall_is_not_as_old_as_an_earlier_runs_checkpoint():
    stall = judged("ml/trainer", "stalled", "no-progress")
    began = stall.time - timedelta(minutes=5)
    stall = replace(stall, since=began, quiet_seconds=1200.0, last_progress=began - timedelta(days=7))
    fleet = bad_night()
    fleet.pods = lambda: [JobPod(stall, "train")]
    with closing(serve(fleet, review)) as server:
        assert "No progress for 20 min" in page(server.port, "/jobs/ml/train").text


def test_the_front_has_jobs_worst_first_with_totals_blind_spots_and_costs(port):
    front = page(port, "/")
    assert jobs(front) == [
        "finetune-sdxl",
        "llama-70b",
        "whisper-eval",
        "tokenize",
        "tts",
        "lr-sweep",
        "reward-model",
    ]
    facts = (
        "3 jobs are stuck",
        "7 jobs, 33 pods and 101 GPUs",
        "41 GPUs at stake",
        "Lost agent on gpu-23, 1 pod",
        "Blind agent on gpu-31, 1 pod",
        "culprit llama-70b-2 on gpu-13",
        "3 incidents, 14.4 GPU-hours lost",
        "wait: ",
    )
    assert [fact for fact in facts if fact not in front.text] == []


def test_of_a_sweep_only_the_stalled_pods_gpus_are_at_stake(fleet, port):
    fleet.listed = [JobPod(judged(f"ml/{s}", s), "Job/sweep", 2) for s in ("running", "stalled", "unknown")]
    assert "2 GPUs at stake" in page(port, "/").text


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("namespace=speech", ["whisper-eval", "tts"]),
        ("status=stalled&namespace=&q=", ["llama-70b", "whisper-eval"]),
        ("q=GPU-14", ["llama-70b"]),
        ("q=oom", ["tokenize"]),
        ("q=nothing", []),
    ],
)
def test_filters(port, query, expected):
    assert jobs(page(port, f"/?{query}")) == expected


def test_what_it_does_not_know_is_refused(port):
    refused = "/?stauts=dead", "/?status=sad", "/?page=x", "/incidents?since=1y", f"{GANG}?x"
    missing = "/jobs/research/nobody", "/incidents/research/none", "/static/..%2Fsite.py", "/other"
    assert [get(port, path)[0] for path in (*refused, *missing)] == [400] * 5 + [404] * 4


def test_a_large_fleet_comes_in_pages_and_a_large_gang_keeps_its_culprit(fleet, port):
    fleet.listed = [
        *hung_gang(200, culprit=190),
        *(JobPod(judged(f"ml/p{n}"), f"Job/{n}") for n in range(110)),
    ]
    listed = [jobs(page(port, f"/?page={number}")) for number in (1, 2, 3, 99)]
    assert len({job for jobs in listed for job in jobs}) == 111
    assert [len(jobs) for jobs in listed] == [50, 50, 11, 11]
    gang = page(port, GANG)
    assert sum("title" in found for _, found in gang.elements) == 1024
    assert "1523 culprit" in gang.text


def test_a_jobs_page_has_its_signals_ranks_stacks_and_next_steps(port):
    facts = (
        "Signals of llama-70b-2",
        "CPU 0.01 cores floor 0.14 cores",
        "Log age 17 min limit 15 min",
        "18 19 culprit 20",
        "save_checkpoint train.py:88",
        "See who holds the lock",
        "poll-pipeline explain -n research llama-70b-2",
        "Its incidents",
    )
    text = page(port, GANG).text
    assert [fact for fact in facts if fact not in text] == []
    assert "Signals of llama-70b-0" in page(port, f"{GANG}?pod=llama-70b-0").text


def test_a_command_is_safe_to_paste(fleet, port):
    verdict = judged("ml/trainer", "stalled")
    fleet.listed = [JobPod(replace(verdict, workload=replace(verdict.workload, container="a'; id\n#")), "x")]
    command = page(port, "/jobs/ml/x").text.partition("kubectl logs")[2].partition("--tail")[0]
    assert shlex.split(command) == ["-n", "ml", "trainer", "-c", "a'; id #"]


def test_incidents_add_up_and_outlive_their_job(fleet, port):
    fleet.listed = []
    assert "close-wait-unread 5.3" in page(port, "/incidents").text
    assert "2 incidents, 14.4 GPU-hours" in page(port, "/incidents?since=24h").text
    text = page(port, INCIDENT).text
    assert all(fact in text for fact in ("save_checkpoint", "attempt 1 of 3", "floor 0.14 cores"))
    assert Document(get(port, GANG)[1]).links("/incidents/") == [INCIDENT]


@pytest.mark.parametrize("path", ["/", "/incidents", GANG, INCIDENT, "/jobs/research/nobody"])
def test_another_pod_is_refused(port, path):
    tokens = None, "expired", "in-an-outage"
    assert [as_pod(port, path, token)[0] for token in tokens] == [401, 401, 503]


def test_a_website_that_points_its_name_at_the_port_forward_is_refused(port):
    hosts = {"localhost:9754": 200, "[::1]:80": 200, "a.example:9754": 401, "localhost.a.example": 401}
    assert {host: get(port, "/", {"Host": host})[0] for host in hosts} == hosts


def test_a_token_sees_only_its_namespaces(port):
    for path in ("/", "/incidents", "/?q=llama"):
        status, html = as_pod(port, path, "vision")
        assert status == 200
        assert [word for word in ("research", "speech", "llama-70b", "gpu-23") if word in html] == []
    assert "2 jobs, 2 pods and 8 GPUs" in Document(as_pod(port, "/", "vision")[1]).text
    hidden = GANG, INCIDENT, "/jobs/research/nobody", "/?namespace=research", "/incidents?namespace=research"
    assert {as_pod(port, path, "vision")[0] for path in hidden} == {403}
    assert [as_pod(port, GANG, token)[0] for token in ("research", "admin")] == [200, 200]


def test_a_chart_leaves_a_gap_where_nothing_was_read_and_puts_a_value_on_its_side_of_the_floor():
    trace = Trace(Signal.NETWORK, (9e9, None, 10.0), (8000.0,) * 3, (SignalState.ADVANCING,) * 3)
    (strip,) = chart_of(Series("uid", (0, 1, 2), (trace,)), None).strips
    high, low = (float(run.removesuffix("h0").split(",")[1]) for run in strip.line.split("M")[1:])
    floor = float(strip.floor_line.split()[0].split(",")[1])
    assert high + 10 < floor < low - 10


@pytest.mark.slow
def test_neither_daemon_loads_the_template_library_before_the_page_is_opened():
    program = "import sys, poll_pipeline.agent.serving, poll_pipeline.controller.serving; print(*sys.modules)"
    assert "jinja2" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()
