"""What an earlier release stored opens whole. The files come from watching a real wedged download."""

import json
from types import SimpleNamespace

import pytest

from poll_pipeline.errors import UsageError
from poll_pipeline.recording import Recorder, read_recording, replay
from poll_pipeline.state import StateStore
from tests.support.formats import FORMATS, leaves

RECORDING = FORMATS / "recording-1.jsonl"


def content(path):
    return set(leaves([json.loads(line) for line in path.read_text().splitlines()]))


def test_a_recording_of_version_1_opens_whole(tmp_path, caplog):
    with Recorder(tmp_path / "again") as recorder:
        for entry in read_recording(RECORDING, {}):
            recorder.record(entry.workload, entry.sample, entry.settings)
    assert content(RECORDING) <= content(tmp_path / "again")
    assert not caplog.records


def test_a_recording_of_version_1_gives_its_verdict():
    *_, (_, verdict) = replay(RECORDING, {})
    assert (verdict.status, verdict.reason, verdict.confidence) == (
        "transfer-wedged",
        "close-wait-unread",
        "high",
    )


def test_a_recording_of_a_later_release_is_refused(tmp_path):
    (tmp_path / "later").write_text('{"poll_pipeline_recording": 2}\n')
    with pytest.raises(UsageError, match="later release"):
        list(replay(tmp_path / "later", {}))


@pytest.mark.parametrize(
    ("name", "suffix", "recall", "save"),
    [
        ("history-1.json", "json", StateStore.recall, StateStore.save),
        ("told-1.json", "told", StateStore.recall_told, StateStore.save_told),
    ],
)
def test_an_agents_state_of_version_1_opens_whole(tmp_path, caplog, name, suffix, recall, save):
    # The name is part of the format: it is how a later release finds the file.
    stored = tmp_path / f"workload-23f3744039d4d311aa6df5af7a806d82.{suffix}"
    stored.write_bytes((FORMATS / name).read_bytes())
    store, source = StateStore(tmp_path), SimpleNamespace(key="node uid-1", cursor=None)

    recalled = recall(store, source)
    stored.unlink()
    save(store, source, recalled)

    assert content(FORMATS / name) <= content(stored)
    assert not caplog.records
