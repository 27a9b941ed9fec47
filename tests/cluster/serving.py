"""Runs an exec agent on the cluster's network, and a relay by which it can be cut off from the API server."""

import json
import os
import select
import socket
import socketserver
import threading
from contextlib import suppress

from tests.cluster.watching import INTERVAL, WINDOW, Watch
from tests.support.receiver import get, series
from tests.support.stream import VerdictStream
from tests.support.waiting import wait_for

LEASE_INTERVAL = 3
SECRET = "the-webhook-secret"


class Serve(Watch):
    """Watches the pods labelled team=`team`."""

    def __init__(self, cluster, namespace, team, kubeconfig, *arguments, **settings):
        self._cluster = cluster
        settings = {
            "probe_timeout": 60,
            "lease_interval": LEASE_INTERVAL,
            "webhook_secret": SECRET,
        } | settings
        variables = {f"POLL_PIPELINE_{name.upper()}": str(value) for name, value in settings.items()}
        words = "poll-pipeline", "serve", "--mode=exec", "--listen=127.0.0.1:0", f"--selector=team={team}"
        timing = f"--stall-after={WINDOW}", f"--interval={INTERVAL}"
        command = namespace.command(*words, *timing, *arguments, kubeconfig=kubeconfig)
        VerdictStream.__init__(self, command, env=os.environ | variables)

    @property
    def port(self):
        wait_for(lambda: '"listening"' in self.stderr or self.exit_code is not None, "the agent to listen")
        assert self.exit_code is None, self.stderr
        return next(line["port"] for line in map(json.loads, self.stderr.splitlines()) if "port" in line)

    def get(self, path):
        with self._cluster.network():
            return get(self.port, path)

    def values(self, name, **labels):
        return [found.value for found in series(self.get("/metrics")[1], name, **labels)]

    def settle(self):
        wait_for(lambda: not any(self.values("deliveries_pending")), "the deliveries")


class Relay(socketserver.ThreadingTCPServer):
    """Made on the cluster's network. While `cut`, it drops its connections and each new one."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.cut = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reroute(self, kubeconfig):
        """A copy of the kubeconfig that leads through the relay."""
        document = json.loads(kubeconfig.read_text())
        document["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{self.server_address[1]}"
        copy = kubeconfig.with_suffix(".relayed")
        copy.write_text(json.dumps(document))
        return copy

    def finish_request(self, client, _):
        if self.cut:
            return
        with suppress(OSError), socket.create_connection(("127.0.0.1", 443)) as server:
            while not self.cut:
                for end in select.select([client, server], [], [], 0.2)[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    (server if end is client else client).sendall(data)

    def __exit__(self, *_):
        self.cut = True
        self.shutdown()
        self.server_close()
