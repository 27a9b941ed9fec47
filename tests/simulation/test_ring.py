"""gloo.jsonl.gz is real: the recording that tests/cluster/test_gangs.py makes, taken on a loaded machine."""

import gzip
import itertools
from collections import Counter
from pathlib import Path
from statistics import mean, median

import pytest

from poll_pipeline.settings import Settings
from poll_pipeline.watching.recording import replay
from tests.simulation.ring import node
from tests.simulation.ring.trial import run_trial


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("ring") / "gloo.jsonl"
    path.write_bytes(gzip.decompress(Path(__file__).with_name("gloo.jsonl.gz").read_bytes()))
    return [verdict for _, verdict in replay(path, {})]


@pytest.fixture(scope="module")
def outcomes():
    settings = Settings()
    return [run_trial(seed, settings) for seed in range(200)]


def straggles(verdict):
    return any(advisory.name == "straggler" for advisory in verdict.advisories)


def test_the_recorded_faults_are_each_put_down_to_the_right_rank(recorded):
    blamed = (verdict.gang.summary for verdict in recorded if verdict.gang.culprit)
    assert list(dict.fromkeys(blamed)) == [
        "The culprit is ring-1: it was stopped.",
        "The culprit is ring-2: it is held up by peer-silent.",
        "The culprit is ring-1: it died.",
    ]
    assert {verdict.workload.pod for verdict in recorded if straggles(verdict)} == {"ring-1"}


def test_a_model_rank_waits_as_a_real_one_does(recorded):
    waiting = [v.evidence for v in recorded if v.reason == "waiting-on-peer" and v.quiet_seconds > 2]
    assert mean(evidence.cpu.cores for evidence in waiting) == pytest.approx(node.WAITING_CORES, abs=0.002)
    # The real rank also has a parent, which waits for it.
    usual, _ = Counter(frozenset(evidence.threads.items()) for evidence in waiting).most_common(1)[0]
    assert dict(usual) == Counter(node.WAITING_THREADS) | {"child": 1}


def test_a_model_rank_at_a_third_of_its_speed_stands_out_as_a_real_one_does(recorded):
    slowed = list(itertools.takewhile(lambda verdict: not straggles(verdict), recorded))[-12:]
    cores = {
        pod: [v.evidence.cpu.cores for v in slowed if v.workload.pod == pod] for pod in ("ring-0", "ring-1")
    }
    ratio = median(cores["ring-1"]) / median(cores["ring-0"])
    assert ratio == pytest.approx(3 - 2 * node.COLLECTIVE_SHARE, rel=0.15)


def test_a_seed_always_gives_the_same_run():
    assert run_trial(3, Settings()) == run_trial(3, Settings())


@pytest.mark.slow
def test_the_right_node_is_named_in_95_percent_of_200_runs(outcomes):
    assert sum(outcome.right for outcome in outcomes) >= 190


@pytest.mark.slow
def test_no_healthy_node_is_ever_named_not_even_the_one_with_high_memory(outcomes):
    assert [outcome for outcome in outcomes if outcome.named - {outcome.faulty}] == []


@pytest.mark.slow
def test_every_leak_is_foreseen_and_a_warm_up_is_no_straggling(outcomes):
    assert all(outcome.oom_risks == {outcome.faulty} for outcome in outcomes if outcome.fault == "leak")
    assert not any(outcome.stragglers for outcome in outcomes if outcome.fault == "crash")
