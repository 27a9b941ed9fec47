"""A webhook's receiver on loopback, and a client for the agent's routes."""

import http.client
import json
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families


class Post(NamedTuple):
    headers: dict
    body: bytes
    answered: int


class Receiver(socketserver.ThreadingTCPServer):
    """Answers each POST with `status`. With None, it hangs up."""

    daemon_threads = True

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_address[1]}/hook"
        self.status = 200
        self.posts = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def accepted(self, pod):
        verdicts = (json.loads(post.body) for post in self.posts if post.answered == 200)
        return [verdict for verdict in verdicts if verdict["workload"]["pod"] == pod]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, body = self.server.status, self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append(Post(dict(self.headers), body, status))
        if status:
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def dripping(start):
    """The URL of a server that sends its first caller `start`, and then a byte now and then for ever."""

    def drip():
        with suppress(OSError), server.accept()[0] as caller:
            caller.sendall(start)
            while True:
                caller.sendall(b"a")
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=drip, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}/"


def get(port, path, headers=None, *, host="127.0.0.1", source=None):
    """The status and text of the answer."""
    connection = http.client.HTTPConnection(host, port, timeout=30, source_address=source and (source, 0))
    try:
        connection.request("GET", path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def series(exposition, name, **labels):
    """The samples of poll_pipeline_NAME that have these labels."""
    samples = (sample for family in text_string_to_metric_families(exposition) for sample in family.samples)
    return [s for s in samples if s.name == f"poll_pipeline_{name}" and labels.items() <= s.labels.items()]
