"""Debian's Chromium, driven over its DevTools protocol, on pages that are served on loopback."""

import base64
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import websocket

from tests.support.receiver import get
from tests.support.waiting import wait_for

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --hide-scrollbars --remote-debugging-port=0"
)
# Chromium looks up its maker's hosts as it starts.
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
PATIENCE = 120
KEY_CODES = {"Tab": 9, "Enter": 13, "End": 35, "ArrowLeft": 37, "ArrowRight": 39, "ArrowDown": 40, "Paste": 0}


class Tab:
    def __init__(self, connection):
        self._connection, self._numbers = connection, itertools.count(1)
        # What the console would show: errors, failed loads, and breaches of the content security policy.
        self.complaints = []
        self._call("Log.enable")
        self._call("Runtime.enable")
        self._call("Emulation.setFocusEmulationEnabled", enabled=True)

    def open(self, url, width=1280, height=900, scheme="light"):
        self._call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self._call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.run("window.earlier = true")
        self.complaints.clear()
        self._call("Page.navigate", url=url)
        self.until("!window.earlier && document.readyState == 'complete'")

    def run(self, script):
        return (
            self._call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
            .get("result", {})
            .get("value")
        )

    def until(self, script):
        try:
            return wait_for(lambda: self.run(script) or time.sleep(0.1), script, PATIENCE)
        except TimeoutError as error:
            error.add_note(str(self.run("document.body.innerText")))
            raise

    def type(self, text):
        self._call("Input.insertText", text=text)

    def press(self, key, *, commands=()):
        """`commands` are the editor's, such as `paste`."""
        for kind in ("keyDown", "keyUp"):
            self._call(
                "Input.dispatchKeyEvent",
                type=kind,
                key=key,
                windowsVirtualKeyCode=KEY_CODES[key],
                text="\r" if key == "Enter" else "",
                commands=list(commands) if kind == "keyDown" else [],
            )

    def refresh(self):
        """As the page does every five seconds."""
        self.run("refresh()")
        assert self.run("document.getElementById('stale').hidden")

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    def _call(self, method, **parameters):
        number = next(self._numbers)
        self._connection.send(json.dumps({"id": number, "method": method, "params": parameters}))
        while (message := json.loads(self._connection.recv())).get("id") != number:
            if message.get("method") in ("Log.entryAdded", "Runtime.exceptionThrown"):
                self.complaints.append(message["params"])
        # A script that meets a navigation has no result.
        return message.get("result", {})


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium")
    # It does not start as root with its sandbox.
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            program,
            *FLAGS.split(),
            ONLY_LOOPBACK,
            *sandbox,
            f"--user-data-dir={profile}",
            "about:blank",
        ]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as browser:
            try:
                with closing(_connect(Path(profile, "DevToolsActivePort"))) as connection:
                    yield Tab(connection)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)


def _connect(port_file):
    port = int(
        wait_for(lambda: port_file.exists() and port_file.read_text().split(), "Chromium", PATIENCE)[0]
    )

    def tabs():
        return [target for target in json.loads(get(port, "/json")[1]) if target["type"] == "page"]

    url = wait_for(tabs, "its first tab", PATIENCE)[0]["webSocketDebuggerUrl"]
    # With a socket of ours, it uses no proxy from the environment.
    direct = socket.create_connection(("127.0.0.1", port), PATIENCE)
    return websocket.create_connection(url, PATIENCE, socket=direct, suppress_origin=True)
