"""Workloads of many real processes, threads and sockets. Run as a script, this is one such workload."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys

# The name by which process-exporter picks them out.
NAME = "bench-crowd"
_PR_SET_NAME = 15


@contextlib.contextmanager
def crowds(workloads=1, *, processes=1, threads=1, sockets=0):
    """Yield each workload's main PID. `threads` and `sockets` are for each process."""
    command = [sys.executable, "-SI", __file__, str(processes), str(threads), str(sockets)]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    leaders = [subprocess.Popen(command, start_new_session=True, **options) for _ in range(workloads)]
    try:
        for leader in leaders:
            for _ in range(processes):
                if (line := leader.stdout.readline()) != b"ready\n":
                    raise RuntimeError(f"a workload did not start: {line}")
        yield [leader.pid for leader in leaders]
    finally:
        for leader in leaders:
            os.killpg(leader.pid, signal.SIGKILL)
            leader.communicate()


def stall(pids):
    for pid in pids:
        os.kill(pid, signal.SIGUSR1)


def _park_threads(libc, count):
    # Native threads, since tens of thousands of Python's would take minutes to start.
    attributes, thread = ctypes.create_string_buffer(128), ctypes.c_ulong()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 17))
    for _ in range(count):
        if code := libc.pthread_create(ctypes.byref(thread), attributes, libc.pause, None):
            raise OSError(code, os.strerror(code))


def _connect_to_self(count):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for _ in range(count // 2):
            client = socket.socket()
            client.connect(server.getsockname())
            client.detach()
            server.accept()[0].detach()


def _main(processes, threads, sockets):
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_NAME, NAME.encode())
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    leads = all(os.fork() for _ in range(processes - 1))
    try:
        _park_threads(libc, threads - 1)
        _connect_to_self(sockets)
    except OSError as error:
        sys.exit(str(error))
    os.write(1, b"ready\n")
    # It advances by reading, which leaves the cores to the watcher.
    with open("/dev/zero", "rb", buffering=0) as zeros:
        while leads and not signal.sigtimedwait({signal.SIGUSR1}, 0.05):
            zeros.read(1 << 14)
    signal.pause()


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
