"""What each combination of flags does about each kind of stall."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from poll_pipeline.supervisor.options import Action, RunOptions
from poll_pipeline.verdict import Confidence, Status

STOP, RECOVER = {"stop_on_stall": True}, {"recover": True}
BOTH = STOP | RECOVER


@pytest.mark.parametrize(
    ("flags", "stall", "expected"),
    [
        ({}, "stalled high", "recovery-off"),
        (RECOVER, "stalled high", "not-a-wedge"),
        (RECOVER, "transfer-wedged high piped", "piped-input"),
        (STOP, "stalled high", Action.STOP),
        (STOP, "transfer-wedged high", Action.STOP),
        (STOP, "stalled low", "low-confidence"),
        (STOP, "transfer-wedged low", "low-confidence"),
        (BOTH, "stalled high", Action.STOP),
        (BOTH, "transfer-wedged high", Action.RESTART),
        (BOTH, "transfer-wedged high piped", Action.STOP),
        (BOTH, "transfer-wedged low", "low-confidence"),
        (BOTH | {"low_confidence_after": 0}, "stalled low", "low-confidence"),
        (BOTH | {"low_confidence_after": 0}, "transfer-wedged low", Action.RESTART),
        (BOTH | {"low_confidence_after": 0}, "transfer-wedged low piped", "piped-input"),
        (BOTH | {"low_confidence_after": 7200}, "transfer-wedged low", "low-confidence-wait"),
    ],
)
def test_a_restart_comes_first_and_low_confidence_never_ends_the_run(flags, stall, expected):
    status, confidence, *piped = stall.split()
    now = datetime.now(UTC)
    verdict = SimpleNamespace(
        status=Status(status), confidence=Confidence(confidence), time=now, since=now - timedelta(hours=1)
    )
    choice = RunOptions(**flags).choose(verdict, piped_input=bool(piped))
    assert (choice if isinstance(choice, Action) else choice.reason) == expected
