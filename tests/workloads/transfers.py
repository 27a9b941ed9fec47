"""Healthy transfers, and jobs whose finished download left a closed socket behind."""

import io
import socket
import time

from client import TLS_1_3, connect, download, get, read_body, upload
from harness import FOREVER, compute, in_child, main, park
from server import CHUNK


def download_slowly(job, tls, sink):
    job.begin()
    with connect(job, tls) as connection, sink:
        get(connection, job.path("endless"))
        job.mark("steady")
        for data in read_body(connection, FOREVER * CHUNK):
            sink.write(data)
            if sink.tell() > 2**23:  # it may be left running for long
                sink.seek(0)


def slow_download_plain(job):
    download_slowly(job, None, io.BytesIO())


def slow_download_tls(job):
    download_slowly(job, TLS_1_3, io.BytesIO())


def slow_download_plain_to_disk(job):
    download_slowly(job, None, (job.dir / "model.bin.part").open("wb"))


def slow_download_tls_to_disk(job):
    download_slowly(job, TLS_1_3, (job.dir / "model.bin.part").open("wb"))


def slow_upload(job):
    job.begin()
    job.mark("steady")
    upload(connect(job), job.path("endless"), chunks=FOREVER)


def slow_reply(job):
    job.begin()
    with connect(job) as connection:
        upload(connection, job.path("unanswered"), chunks=round(job.window * 5))
        connection.recv(1)


def paused_stream(job):
    job.begin()
    with download(job, "silent", TLS_1_3) as connection:
        connection.recv(1)


def short_backoffs(job):
    job.begin()
    job.mark("steady")
    while True:
        with download(job, "complete", TLS_1_3, windows=0.2):
            time.sleep(0.6 * job.window)


def pooled_then_compute(job, tls=TLS_1_3):
    job.begin()
    with download(job, "complete", tls):
        job.mark("steady")
        compute()


def pooled_plain_then_compute(job):
    pooled_then_compute(job, tls=None)


def pooled_then_backoff(job):
    job.begin()
    with download(job, "complete", TLS_1_3):
        job.mark("quiet")
        time.sleep(FOREVER)


def work_then_deadlock(job, step, windows):
    """Repeat `step` until even the late watcher has seen it for that many windows."""
    job.mark("steady")
    while job.awaits_late_watcher():
        step()
    until = time.monotonic() + windows * job.window
    while time.monotonic() < until:
        step()
    job.last_words("epoch 1 done")
    park()


def pooled_then_deadlock(job):
    job.begin()
    with download(job, "complete", TLS_1_3):
        work_then_deadlock(job, lambda: compute(0.1), windows=0.5)


def training_then_deadlock(job):
    """Gradients go to a second rank up to the deadlock, so the network is what moved last."""

    def other_rank():
        with socket.create_connection(listener.getsockname()) as connection:
            while connection.recv(CHUNK):
                pass

    def step():
        compute(0.1)
        peer.sendall(bytes(CHUNK))

    job.begin()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_child(other_rank)
        peer, _ = listener.accept()
        with download(job, "complete", TLS_1_3):
            work_then_deadlock(job, step, windows=1.4)


if __name__ == "__main__":
    main(
        slow_download_plain,
        slow_download_tls,
        slow_download_plain_to_disk,
        slow_download_tls_to_disk,
        slow_upload,
        slow_reply,
        paused_stream,
        short_backoffs,
        pooled_then_compute,
        pooled_plain_then_compute,
        pooled_then_backoff,
        pooled_then_deadlock,
        training_then_deadlock,
    )
