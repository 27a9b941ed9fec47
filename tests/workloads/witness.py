"""Holds a socket and a file for a watcher to look at, and then tells whether looking changed them."""

import fcntl
import json
import os
import socket
import time

from client import download
from harness import log, main, park

UNREAD = 1000


def describe(connection, file):
    status = os.fstat(file.fileno())
    return {
        "blocking": os.get_blocking(connection.fileno()),
        "unread": len(connection.recv(UNREAD, socket.MSG_PEEK | socket.MSG_WAITALL)),
        "receive_timeout": connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16).hex(),
        "file_flags": fcntl.fcntl(file, fcntl.F_GETFL),
        "offset": file.tell(),
        "file": [status.st_size, status.st_mode, status.st_mtime_ns, status.st_ctime_ns],
        "directory": sorted(os.listdir(os.path.dirname(file.name))),
    }


def witness(job):
    """Logs one JSON line, with `before` and `after`, once the late gate opens."""
    job.begin()
    with open(job.dir / "train.log", "w+b", buffering=0) as file:
        file.write(b"step 1\nstep 2\n")
        file.seek(3)
        with download(job, "cut", windows=0.1, leave_unread=UNREAD) as connection:
            before = describe(connection, file)
            while job.awaits_late_watcher():
                time.sleep(0.5)
            log(json.dumps({"before": before, "after": describe(connection, file)}))
            park()


if __name__ == "__main__":
    main(witness)
