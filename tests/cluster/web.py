"""HTTP on the cluster's network."""

import json
import threading
from collections import defaultdict
from contextlib import suppress
from http.client import HTTPException
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

_DIRECT = build_opener(ProxyHandler({}))


def fetch(cluster, url, **query):
    """The body of a 2xx answer, or None: the server may not be up yet."""
    address = f"{url}?{urlencode(query)}" if query else url
    with cluster.network(), suppress(OSError, HTTPException), _DIRECT.open(address, timeout=30) as answer:
        return answer.read().decode()
    return None


class VerdictLog:
    """Asks agents for /verdicts and /metrics twice a second, and keeps each verdict once."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._verdicts = defaultdict(dict)
        self._stop = threading.Event()

    def follow(self, url):
        threading.Thread(target=self._poll, args=[url], daemon=True).start()

    def of(self, namespace, pod):
        return list(self._verdicts[namespace, pod].values())

    def _poll(self, url):
        while not self._stop.wait(0.5):
            if fetch(self._cluster, f"{url}/metrics") is None:
                continue
            for verdict in json.loads(fetch(self._cluster, f"{url}/verdicts") or "[]"):
                workload = verdict["workload"]
                self._verdicts[workload["namespace"], workload["pod"]][verdict["time"]] = verdict

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Not joined: a request to an agent that has gone ends only at its timeout.
        self._stop.set()
