"""The demo's download server. A request is `trickle`, or the number of chunks after which it hangs up."""

import contextlib
import itertools
import socketserver
import threading
import time
from collections.abc import Iterator

_CHUNK = bytes(4096)
# A TLS 1.3 close alert has this length. With the FIN, it leaves 25 bytes that nobody reads.
_GOODBYE = bytes(24)


class _Download(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        request = self.rfile.readline(16).strip()
        with contextlib.suppress(OSError):
            for _ in range(int(request)) if request.isdigit() else itertools.count():
                self.wfile.write(_CHUNK)
                time.sleep(0.05)
            self.wfile.write(_GOODBYE)


@contextlib.contextmanager
def serving() -> Iterator[int]:
    """Serve on loopback, and yield the port."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Download) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
