"""The job behaves under `run` as it would without it."""

import os
import random
import signal
import subprocess
import sys
import termios

import psutil
import pytest

from tests.support.waiting import wait_for

# It names each signal that it gets. Signals are passed on in order, so the last proves that no more will come.
LISTENER = """
import os, signal
wanted = {signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGRTMAX}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", [os.isatty(n) for n in range(3)], os.isatty(1) and tuple(os.get_terminal_size()), flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGRTMAX:
    print(signal.Signals(number).name, flush=True)
"""
ORPHAN_IS_REAPED = """
orphan=$(sleep 0.1 >/dev/null & echo $!)
while [ -e /proc/$orphan ]; do sleep 0.05; done
echo parent $PPID; exec sleep 600
"""


def outcome(process, data=None):
    return (*process.communicate(data, timeout=120), process.returncode)


def test_input_output_and_the_exit_code_pass_byte_for_byte(start):
    data = random.Random(0).randbytes(3 << 20)
    process = start("--", "sh", "-c", r"cat; printf 'a\r\377' >&2; exit 42", stdin=subprocess.PIPE)
    assert outcome(process, data) == (data, b"a\r\xff", 42)


def test_streams_that_share_a_file_keep_their_order_and_arguments_stay_the_jobs(start):
    script = 'for n in $(seq 200); do echo "$1"; echo $n >&2; done'
    process = start("sh", "-c", script, "sh", "--recover", stderr=subprocess.STDOUT)
    assert outcome(process)[0].decode() == "".join(f"--recover\n{n}\n" for n in range(1, 201))


def test_a_closed_reader_reaches_the_job_as_sigpipe(start):
    process = start("--", "yes")
    assert process.stdout.read(2) == b"y\n"
    process.stdout.close()
    assert process.wait(120) == -signal.SIGPIPE
    assert process.stderr.read() == b""


def test_a_reader_that_never_reads_does_not_keep_a_signal_from_ending_it(start):
    process = start("--grace=0.2", "--", "yes")
    process.stdout.read(2)
    process.terminate()
    assert process.wait(120) == -signal.SIGTERM


@pytest.mark.parametrize(("own_code", "expected"), [(0, 1), (42, 42)])
def test_a_full_disk_does_not_kill_the_job_but_is_never_a_success(start, tmp_path, own_code, expected):
    script = f"seq 100000 && touch finished && exit {own_code}"
    with open("/dev/full", "wb") as full:
        _, errors, code = outcome(start("--", "sh", "-c", script, stdout=full, cwd=tmp_path))
    assert errors.startswith(b"poll-pipeline: Some of the job's output could not be written: No space")
    assert code == expected
    assert (tmp_path / "finished").exists()


def test_a_last_line_that_found_no_reader_is_no_success(start):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        assert start("--", "echo", "result", stdout=closed).wait(120) == -signal.SIGPIPE


def test_each_signal_arrives_once_whether_sent_to_the_supervisor_or_its_group(start):
    process = start("--", sys.executable, "-c", LISTENER)
    assert process.stdout.readline() == b"ready [False, False, False] False\n"
    for send, number in [
        (os.kill, signal.SIGHUP),
        (os.killpg, signal.SIGUSR1),
        (os.kill, signal.SIGINT),
        (os.killpg, signal.SIGTERM),
    ]:
        send(process.pid, number)
        assert process.stdout.readline().decode() == f"{number.name}\n"
    process.send_signal(signal.SIGRTMAX)
    assert (process.stdout.read(), process.wait(120)) == (b"", 0)


def test_a_terminal_stays_one_and_ctrl_c_arrives_once(start):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (33, 99))
    # A session's leader takes the first terminal that it opens as its own.
    attach = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(theirs)]
    process = start("--", sys.executable, "-c", LISTENER, before=attach)
    with open(ours, "r+b", buffering=0) as terminal, open(theirs, "wb", buffering=0) as far_end:
        assert terminal.readline() == b"ready [True, True, True] (99, 33)\r\n"
        terminal.write(b"\x03")
        assert terminal.readline().replace(b"^C", b"") == b"SIGINT\r\n"
        process.send_signal(signal.SIGRTMAX)
        assert process.wait(120) == 0
        far_end.write(b"end\n")
        assert terminal.readline().replace(b"^C", b"") == b"end\r\n"


def test_as_pid_1_it_reaps_orphans_and_passes_sigterm_on(start):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run(["sh", "-c", " ".join([*unshare, "true"])], capture_output=True).returncode:
        pytest.skip("cannot make a PID namespace")
    process = start("--", "sh", "-c", ORPHAN_IS_REAPED, before=unshare)
    assert process.stdout.readline() == b"parent 1\n"
    os.kill(psutil.Process(process.pid).children()[0].pid, signal.SIGTERM)
    assert outcome(process) == (b"", b"", 143)


def test_a_fault_of_the_watchdog_leaves_the_job_alone(start, tmp_path):
    broken = "import poll_pipeline.cli as c, poll_pipeline.watching.watcher as w; w.judge = lambda *_: 1 / 0; c.main()"
    decisions = tmp_path / "decisions"
    process = start(
        "--recover", "--decisions", decisions, "--", "cat", program=("-c", broken), stdin=subprocess.PIPE
    )
    wait_for(lambda: decisions.exists() and "watchdog-fault" in decisions.read_text(), "the fault", 120)
    assert outcome(process, b"still here") == (b"still here", b"", 0)


@pytest.mark.parametrize(
    ("words", "code", "complaint"),
    [
        ([], 2, "give the command to run"),
        (["--", "no-such-command"], 127, "cannot run no-such-command: No such file"),
        (["--", "/"], 126, "cannot run /: Permission denied"),
        (["--dry-run", "echo"], 2, "need --recover"),
        (["--stop-on-stall", "--low-confidence-after=1h", "echo"], 2, "need --recover"),
        (["--grace=soon", "echo"], 2, "--grace: 'soon' is not a duration"),
        (["--recover", "--ladder=/dev/null", "echo"], 2, "/dev/null: rungs: Field required"),
    ],
)
def test_a_request_that_cannot_be_met_gets_one_line_and_starts_nothing(start, words, code, complaint):
    output, errors, actual = outcome(start(*words))
    (line,) = errors.decode().splitlines()
    assert complaint in line
    assert (output, actual) == (b"", code)
