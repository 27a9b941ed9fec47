"""One rank of a real gloo job, which takes orders through a shared directory.

Between steps a rank looks for the file `orders/RANK`, and does as it says for as long as it is there.
"""

import argparse
import contextlib
import itertools
import os
import signal
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from harness import FOREVER, burn, log

# About a sixth of a core for each rank, so that three fit on a busy machine.
STEP_CPU_SECONDS, STEP_REST_SECONDS = 0.01, 0.05


def read_order(path):
    try:
        return path.read_text().split()
    except FileNotFoundError:
        return []


def wedge_in_download(server, pending):
    """Fetch from a server that falls silent, into a partial file."""
    host, port = server.split(":")
    with (
        socket.create_connection((host, port)) as connection,
        tempfile.NamedTemporaryFile(suffix=".part") as file,
    ):
        connection.sendall(b"GET /silent/0.5/ring HTTP/1.1\r\n\r\n")
        connection.settimeout(0.5)
        while pending():
            with contextlib.suppress(TimeoutError):
                file.write(connection.recv(1 << 16))


def obey(path):
    order = read_order(path)

    def pending():
        return path.exists()

    match order:
        case ["slow", speed]:
            burn(STEP_CPU_SECONDS * (1 / float(speed) - 1))
        case ["compute"]:
            while pending():
                burn(0.02)
                time.sleep(0.02)
        case ["download", server]:
            wedge_in_download(server, pending)


def train(options):
    os.environ.update(GLOO_SOCKET_IFNAME="eth0", OMP_NUM_THREADS="1")
    import torch

    store = f"file://{options.dir}/rendezvous"
    torch.distributed.init_process_group(
        "gloo", store, timedelta(seconds=FOREVER), options.size, options.rank
    )
    gradients = torch.zeros(1024)
    for step in itertools.count():
        burn(STEP_CPU_SECONDS)
        obey(options.dir / "orders" / str(options.rank))
        torch.distributed.all_reduce(gradients)
        time.sleep(STEP_REST_SECONDS)
        if step % 4 == 0:
            log(f"step {step}")
            (options.dir / f"training-{options.rank}").touch()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--size", type=int, required=True)
    options = parser.parse_args()
    # PID 1 cannot be stopped or killed from inside its container, so the rank is its child.
    if rank := os.fork():
        (options.dir / f"pid-{options.rank}").write_text(str(rank))
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
        code = os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])
        (options.dir / f"ended-{options.rank}").touch()
        os._exit(code if code >= 0 else 128 - code)
    train(options)


if __name__ == "__main__":
    main()
