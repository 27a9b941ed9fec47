"""Running the command line against local processes."""

import json
import subprocess

from tests.real.rig import POLL_PIPELINE
from tests.support.stream import VerdictStream

WINDOW = 4
TIMING = (f"--stall-after={WINDOW}s", "--interval=0.4s")


def run(*arguments, **options):
    command = [POLL_PIPELINE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def check(*arguments, state, **options):
    result = run("check", "--json", "--state-dir", state, *TIMING, *arguments, **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout), result


def watch(*arguments, **options):
    return VerdictStream([POLL_PIPELINE, "watch", "--json", *TIMING, *arguments], **options)


def having(**fields):
    return lambda verdict: all(verdict[name] == value for name, value in fields.items())


def said(verdict):
    return f"{verdict['status']} {verdict['reason']} {verdict['confidence']}"
