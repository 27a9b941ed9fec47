"""A sample that never returns makes no tick wait for it, and no other workload."""

import threading

from poll_pipeline.settings import Settings
from poll_pipeline.sources.local import LocalTargets
from poll_pipeline.watcher import Watcher
from tests.support.waiting import wait_for

SETTINGS = Settings(interval=0.1, probe_timeout=0.2, signals_off=["logs", "gpu"])


def test_a_hung_sample_is_unknown_and_is_not_started_again(start, mocker):
    stuck, other = (start("threading.Event().wait()") for _ in range(2))
    targets, release = LocalTargets([stuck, other], SETTINGS), threading.Event()
    source = targets._waiting[0]
    sample = source.sample
    probe = mocker.patch.object(
        source, "sample", side_effect=lambda *given: release.wait() and sample(*given)
    )

    def until(pid, condition):
        def judged():
            verdicts = [judged.verdict for judged in watcher.tick()]
            return next((v for v in verdicts if v.workload.pid == pid and condition(v)), None)

        return wait_for(judged, f"a verdict on {pid}")

    with Watcher(targets, SETTINGS) as watcher:
        try:
            failed = until(stuck, bool)
            until(other, lambda verdict: verdict.reason != "probe-failed")
            assert probe.call_count == 1
        finally:
            release.set()
        until(stuck, lambda verdict: verdict.reason != "probe-failed")
    assert (failed.status, failed.reason) == ("unknown", "probe-failed")
    assert "a probe has not returned" in failed.summary
