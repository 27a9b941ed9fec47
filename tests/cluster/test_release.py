"""`make push`, with buildah, Helm and a real registry on loopback."""

import json
import os
import socket
import subprocess
import sys
import zipfile
from contextlib import suppress
from importlib.metadata import version

import pytest
import yaml

from tests.cluster.harness import images, tools
from tests.cluster.harness.host import CHECKOUT, SEARCH_PATH, call, lock
from tests.cluster.image import build_flags
from tests.support.processes import Sessions
from tests.support.receiver import get

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

VERSION = version("poll-pipeline")


@pytest.fixture
def port(cluster, tmp_path):
    tools.install(["docker-registry"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    config = tmp_path / "registry.yaml"
    config.write_text(
        json.dumps({"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}})
    )

    def answers():
        with suppress(OSError):
            return get(port, "/v2/")[0] == 200

    with Sessions() as sessions:
        sessions.start(["docker-registry", "serve", config], tmp_path / "registry.log")
        sessions.wait_for(answers, "the registry")
        yield port


def test_the_pushed_chart_runs_the_pushed_image(port, tmp_path):
    registry, dist = f"127.0.0.1:{port}/team", tmp_path / "dist"
    variables = {
        "VENV": sys.prefix,
        "DIST": dist,
        "ENGINE": "buildah",
        "BUILD_ARGS": " ".join(build_flags(images.base_image())),
        "REGISTRY": registry,
        "PLAIN_HTTP": 1,
    }
    # The tests' own environment has the build backend already.
    make = ["make", f"--old-file={sys.prefix}/.build", "push", *(f"{k}={v}" for k, v in variables.items())]
    with lock("product-image"):
        done = subprocess.run(
            make, cwd=CHECKOUT, env=os.environ | {"PATH": SEARCH_PATH}, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (dist / f"poll-pipeline-{VERSION}.tgz").exists()
    assert "poll_pipeline/verdict.py" in zipfile.ZipFile(*dist.glob("*.whl")).namelist()

    chart = f"oci://{registry}/charts/poll-pipeline"
    assert f"helm install poll-pipeline {chart} " in done.stdout
    objects = yaml.safe_load_all(call("helm", "template", chart, "--plain-http", "--skip-tests"))
    pods = [found["spec"]["template"] for found in objects if "template" in (found or {}).get("spec", {})]
    (image,) = {container["image"] for pod in pods for container in pod["spec"]["containers"]}
    repository, _, tag = image.rpartition(":")
    assert repository == f"{registry}/poll-pipeline"
    assert set(json.loads(get(port, "/v2/team/poll-pipeline/tags/list")[1])["tags"]) == {tag, VERSION}
    # `helm upgrade --reuse-values` would hold on to a tag among the values.
    assert yaml.safe_load(call("helm", "show", "values", chart, "--plain-http"))["image"]["tag"] == ""

    call("buildah", "rmi", image, f"{repository}:{VERSION}")
    container = call("buildah", "from", "--quiet", "--pull-always", "--tls-verify=false", image).strip()
    try:
        said = call("buildah", "run", "--isolation=chroot", container, "poll-pipeline", "--version")
    finally:
        call("buildah", "rm", container)
        call("buildah", "rmi", image)
    assert said == f"poll-pipeline {VERSION}\n"
