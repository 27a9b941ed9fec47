"""`make dist` and `make push` refuse, before they build anything, what cannot work."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOCAL = "REGISTRY=127.0.0.1:1"


def refusal(tmp_path, tools, *words):
    """Each of the `tools` is only a name on the PATH."""
    for tool in tools:
        (tmp_path / tool).symlink_to(shutil.which("false"))
    command = [shutil.which("make"), f"VENV={tmp_path}", f"--old-file={tmp_path}/.build", *words]
    done = subprocess.run(command, cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr.splitlines()[0]


@pytest.mark.parametrize(
    ("registry", "complaint"),
    [
        ("", "name your registry"),
        ("https://localhost", "no scheme"),
        ("localhost/Team", "lower case"),
        ("localhost/a b", "a host and an optional path"),
        ("localhost/a|b", "a host and an optional path"),
        ("localhost/team:1", "a host and an optional path"),
        ("team", "must start with a host"),
    ],
)
def test_a_push_needs_the_name_of_a_registry(tmp_path, registry, complaint):
    assert complaint in refusal(tmp_path, (), "push", f"REGISTRY={registry}")


@pytest.mark.parametrize("target", [["dist"], ["push", LOCAL]])
@pytest.mark.parametrize(
    ("tools", "words", "complaint"),
    [
        (["buildah"], [], "helm is not on the PATH"),
        (["helm"], [], "install buildah, podman or docker"),
        (["helm", "buildah"], ["ENGINE=podman"], "ENGINE names podman"),
    ],
)
def test_a_missing_tool_is_named(tmp_path, target, tools, words, complaint):
    assert complaint in refusal(tmp_path, tools, *target, *words)
