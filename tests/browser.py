"""Headless Chromium with software WebGPU, driven over its debugging pipe, on a locally served folder."""

import base64
import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = [
    "--headless",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--remote-debugging-pipe",
    "--log-level=3",
    "--no-first-run",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
] + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
PATIENCE = 1200  # seconds


class PageError(Exception):
    pass


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


class Page:
    def __init__(self, browser):
        self._browser, self._received, self._numbers, self._session = browser, b"", itertools.count(), {}
        target = self.send("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.send("Target.attachToTarget", targetId=target, flatten=True)
        self.send("Page.enable")

    def _next(self):
        while b"\0" not in self._received:
            assert select.select([self._browser.stdout], [], [], PATIENCE)[0], "Chromium did not answer"
            more = self._browser.stdout.read(1 << 20)
            assert more, "Chromium has exited"
            self._received += more
        message, self._received = self._received.split(b"\0", 1)
        return json.loads(message)

    def send(self, method, **parameters):
        request = {"id": next(self._numbers), "method": method, "params": parameters} | self._session
        os.write(self._browser.stdin.fileno(), json.dumps(request).encode() + b"\0")
        while (answer := self._next()).get("id") != request["id"]:
            pass
        assert "result" in answer, answer
        return answer["result"]

    @contextlib.contextmanager
    def showing(self, directory):
        with Server(("127.0.0.1", 0), partial(Files, directory=directory)) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                self.send("Page.navigate", url=f"http://127.0.0.1:{server.server_port}/")
                while self._next().get("method") != "Page.loadEventFired":
                    pass
                yield self
            finally:
                server.shutdown()

    def run(self, body, **values):
        """Runs the body of an async function, which sees `values` by name."""
        code = f"(async ({{{', '.join(values)}}}) => {{{body}}})({json.dumps(values)})"
        answer = self.send(
            "Runtime.evaluate", expression=code, awaitPromise=True, returnByValue=True, userGesture=True
        )
        if "exceptionDetails" in answer:
            raise PageError(answer["exceptionDetails"])
        return answer["result"].get("value")

    def wait_for(self, condition):
        self.run(f"while (!({condition})) await new Promise((resume) => setTimeout(resume, 50));")

    def text(self, selector):
        return self.run("return document.querySelector(selector).textContent", selector=selector)

    def screenshot(self, name, height):
        """With ANYGPU_TEST_SCREENSHOTS, saves one in that folder."""
        if folder := os.environ.get("ANYGPU_TEST_SCREENSHOTS"):
            self.send(
                "Emulation.setDeviceMetricsOverride",
                width=900,
                height=height,
                deviceScaleFactor=1,
                mobile=False,
            )
            with open(f"{folder}/{name}.png", "wb") as file:
                file.write(base64.b64decode(self.send("Page.captureScreenshot")["data"]))


@pytest.fixture(scope="module")
def page():
    if os.name != "posix":
        pytest.skip("talks to Chromium through inherited descriptors")
    if not CHROMIUM and "CI" not in os.environ:
        pytest.skip("needs Chromium on PATH")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # Chromium takes commands on descriptor 3, and answers on 4.
        command = [
            "sh",
            "-c",
            'exec "$@" 3<&0 4>&1 >&2',
            "sh",
            CHROMIUM,
            *FLAGS,
            f"--user-data-dir={profile}",
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as browser:
            try:
                yield Page(browser)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
