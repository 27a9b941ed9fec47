"""Bad input gets one clear line, exit code 2 and no traceback."""

import os

import pytest

from tests.local.commands import run

KUBECONFIG = """
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: test, user: {token: hunter2}}]
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "kubeconfig").write_text(KUBECONFIG)
    (tmp_path / "broken").write_text("users: [{token: hunter2")
    (tmp_path / "settings.yaml").write_text("stall_aftr: 1m")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "XDG"))}
    return {"cwd": tmp_path, "env": environment | {"HOME": str(tmp_path)}}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("watch", "name what to look at"),
        ("watch --pid 1 --stall-after soon", "'soon' is not a duration"),
        ("watch --pid 1 --config settings.yaml", "unknown setting 'stall_aftr'"),
        ("watch --pid 1 --config absent.yaml", "cannot read absent.yaml"),
        ("watch --pid 1 --record settings.yaml", "is not a recording"),
        ("watch --pid one", "--pid"),
        ("watch --pid 4194305", "there is no process 4194305"),
        ("watch --frobnicate", "--frobnicate"),
        ("watch trainer --pid 1", "not both"),
        ("watch trainer", "there is no kubeconfig"),
        ("check trainer --kubeconfig broken", "cannot use the kubeconfig broken"),
        ("check trainer --kubeconfig kubeconfig --context absent", "absent"),
        ("doctor deployment/web --kubeconfig kubeconfig", "neither a pod nor job/NAME"),
        ("replay settings.yaml", "is not a recording"),
        ("replay absent", "cannot read absent"),
    ],
)
def test_bad_input_gets_one_clear_line(home, arguments, complaint):
    result = run(*arguments.split(), **home)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in line
    assert "hunter2" not in line
    assert (home["cwd"] / "settings.yaml").read_text() == "stall_aftr: 1m"


def test_an_api_server_that_does_not_answer_is_unknown(home):
    result = run("check", "trainer", "--kubeconfig", "kubeconfig", **home)
    assert (result.returncode, result.stderr) == (6, "")
    assert "default/trainer unknown (probe-failed, low)" in result.stdout
    assert "Connection refused" in result.stdout


def test_a_users_text_cannot_steer_the_terminal(home):
    assert "\x1b" not in run("replay", "\x1b[2Jfile", **home).stderr


def test_text_that_the_locale_lacks_is_no_crash(home):
    (home["cwd"] / "mine").write_text("description: café\nduration: 5m\njobs: [{count: 1}]", encoding="utf-8")
    home["env"] |= {"PYTHONIOENCODING": "ascii"}
    result = run("simulate", "mine", **home)
    assert (result.returncode, result.stderr) == (0, "")
    assert "caf?" in result.stdout
