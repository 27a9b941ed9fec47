"""Where the cluster keeps its files on the host, and how the harness runs programs there."""

import fcntl
import os
import shlex
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

HOME = Path(os.environ.get("TEST_CLUSTER_HOME", "/var/tmp/poll-pipeline-cluster")).absolute()
TOOLS = HOME / "tools"
IMAGES = HOME / "images"

# Everything under STATE belongs to one life of the cluster, and goes when it stops.
STATE = HOME / "node"
LOGS = STATE / "logs"
KUBECONFIG = STATE / "admin.kubeconfig"
INIT_PID = STATE / "init.pid"

CHECKOUT = Path(__file__).resolve().parents[3]
SEARCH_PATH = os.pathsep.join([str(TOOLS / "bin"), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


class ClusterError(Exception):
    """Something that should have worked did not."""


class UnavailableError(ClusterError):
    """This machine can't run the cluster."""


def call(*argv, input=None, timeout=600, **options):
    """Run a program to its end and return its output. A failure carries what the program said."""
    words = [str(word) for word in argv]
    try:
        result = subprocess.run(
            words,
            input=input,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            env=os.environ | {"PATH": SEARCH_PATH},
            **options,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(str(error)) from error
    if result.returncode != 0:
        said = (result.stderr or result.stdout).strip()[-4000:]
        raise ClusterError(f"{said}\n(exit {result.returncode} from: {shlex.join(words)})")
    return result.stdout


def retry(attempt, what, timeout=180):
    """Call `attempt` until it returns something other than False and raises no ClusterError."""
    deadline = time.monotonic() + timeout
    last_error = ""
    while time.monotonic() < deadline:
        try:
            if attempt() is not False:
                return
        except ClusterError as error:
            last_error = f"\n{error}"
        time.sleep(0.25)
    raise ClusterError(f"gave up waiting for {what} after {timeout} s; the logs are in {LOGS}{last_error}")


@contextmanager
def lock(name, mode=fcntl.LOCK_EX):
    """Hold a lock that every checkout, run and xdist worker on this machine sees."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / f"{name}.lock").open("a") as file:
        fcntl.flock(file, mode)
        yield
