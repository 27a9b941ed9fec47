"""A light stand-in for a rank: it passes a token round a ring of sockets, and logs each round."""

import itertools
import os
import socket
import sys
import time
from pathlib import Path

PORT = 29500
SHARED = Path("/shared")


def main(rank, size):
    listener = socket.create_server(("", PORT))
    (SHARED / f"address-{rank}.partial").write_text(socket.gethostbyname(socket.gethostname()))
    (SHARED / f"address-{rank}.partial").rename(SHARED / f"address-{rank}")
    while not (neighbour := SHARED / f"address-{(rank + 1) % size}").exists():
        time.sleep(0.5)
    onward = socket.create_connection((neighbour.read_text(), PORT))
    inward, _ = listener.accept()
    print(f"pid {os.getpid()}", flush=True)
    for step in itertools.count():
        onward.sendall(b".")
        inward.recv(1)
        print(f"step {step}", flush=True)
        time.sleep(0.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
