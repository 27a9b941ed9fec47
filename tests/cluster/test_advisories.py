"""Real pods against real cgroup limits."""

import pytest

from tests.cluster.watching import WINDOW, Watch, outline, shell_pod, start_all

LIMIT = 128 << 20
STEADY = {"holds-65": ["--share", 0.65], "holds-88": ["--share", 0.88]}
STEADY["fills-cache"] = ["--share", 0.65, "--reread", "/shared/data"]


def advisory(verdict, name):
    return next((found for found in verdict["advisories"] if found["name"] == name), None)


@pytest.fixture(scope="module")
def watch(namespace):
    def limited(**limits):
        # Small requests, so that the pods fit beside those of other tests.
        return {"labels": {"test": "advisories"}, "resources": {"limits": limits, "requests": {"cpu": "10m"}}}

    def holder(name, options):
        command = ["python", "/workloads/memory.py", "--limit", LIMIT, *options]
        return namespace.pod(name, command, **limited(memory=str(LIMIT)))

    pace = namespace.shared / "pace"
    pace.touch()
    pods = [holder(name, options) for name, options in STEADY.items()]
    pods.append(holder("leaks", ["--share", 0.32, "--leak", 0.042, "--pace", "/shared/pace"]))
    pods.append(shell_pod(namespace, "throttled", "while :; do :; done", **limited(cpu="100m")))
    with Watch(namespace, "-l", "test=advisories") as watch:
        start_all(namespace, *pods)
        # The leak takes one step for each tick, however slowly a loaded machine ticks.
        verdict = watch.until("leaks", reason="logging")
        while verdict["status"] != "dead":
            with pace.open("a") as file:
                file.write(".")
            verdict = watch.until("leaks", since=verdict)
        yield watch


def test_a_leak_is_warned_of_at_least_three_ticks_before_the_kill(watch):
    *alive, death = watch.of("leaks")
    warned = [verdict for verdict in alive if advisory(verdict, "oom-risk")]
    assert outline(death) == ("dead", "oom-killed")
    assert len(warned) >= 3
    assert {verdict["status"] for verdict in warned} == {"running"}
    assert advisory(warned[0], "oom-risk")["value"] > advisory(warned[-1], "oom-risk")["value"]


@pytest.mark.parametrize("pod", STEADY)
def test_memory_that_is_high_and_steady_is_no_risk(watch, pod):
    span = watch.span(watch.until(pod, reason="logging"), 2 * WINDOW)
    assert {verdict["status"] for verdict in span} == {"running"}
    assert [verdict for verdict in watch.of(pod) if advisory(verdict, "oom-risk")] == []


def test_a_throttled_pod_is_starved_and_still_running(watch):
    verdict = watch.until("throttled", lambda verdict: advisory(verdict, "cpu-starved"))
    assert verdict["status"] == "running"
