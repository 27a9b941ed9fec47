"""The tutorial's second part, run from the page itself."""

import json
import time

import pytest

from tests.cluster.chart import CHART
from tests.cluster.client import POLL_SECONDS
from tests.cluster.manifests import PYTHON
from tests.cluster.watching import PATIENCE
from tests.support.tutorial import steps

# The first test also builds the image, perhaps with no layer cached.
pytestmark = pytest.mark.timeout(900)


def test_the_commands_print_what_the_page_shows(namespace, image, tmp_path):
    # Other tests share this cluster, so the release keeps to one namespace, where incidents must be asked for.
    values = {
        "image": {"repository": image.repository, "tag": image.tag, "pullPolicy": "Never"},
        "watchNamespace": namespace.name,
        "incidents": {"enabled": True},
        "node": {"stateHostPath": "/run/poll-pipeline"},
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    changes = {
        "oci://$REGISTRY/charts/poll-pipeline": str(CHART),
        "python:3.11-slim": PYTHON,
        "-n poll-pipeline": f"-n {namespace.name}",
        "--create-namespace": "--create-namespace --values values.json",
    }

    def run(commands):
        for written, here in changes.items():
            commands = commands.replace(written, here)
        done = namespace.run("bash", "-ec", commands, cwd=tmp_path, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.replace(namespace.name, "default")

    def follow(step):
        deadline = time.monotonic() + PATIENCE
        while missing := step.missing_from(output := run(step.commands)):
            assert time.monotonic() < deadline, f"{missing} is not in:\n{output}"
            time.sleep(2 * POLL_SECONDS)

    write_script, _ = steps("On your machine")[0].commands.split("python3 -u")
    write_inbox, _ = steps("Get a message")[0].commands.split("python3 inbox.py")
    run(write_script + write_inbox)
    # The `image` fixture has built the same Dockerfile, and test_release.py tries the push.
    build, *others, uninstall = steps("In a cluster")
    assert build.commands.startswith("make push")
    assert sum(bool(step.shown) for step in others) == 4
    try:
        for step in others:
            follow(step)
    finally:
        run(uninstall.commands)
