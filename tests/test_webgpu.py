"""The kernel language reaches its second target: a generated WGSL kernel runs in a browser."""

import json
import math
import os
import queue
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent
PRINTER = TESTS.parent / "build/cmake/tests/cpp/print_web_kernel"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = [
    "--headless",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--no-first-run",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
] + ["--no-sandbox"] * (os.geteuid() == 0)


def run_in_browser(job, directory):
    answers = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    shutil.copy(TESTS / "webgpu_page.html", directory / "index.html")
    (directory / "job.json").write_text(json.dumps(job))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [
            CHROMIUM,
            *FLAGS,
            f"--user-data-dir={directory / 'profile'}",
            f"http://127.0.0.1:{server.server_port}/",
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
        with subprocess.Popen(command, env=environment) as browser:
            try:
                return answers.get(timeout=120)
            finally:
                browser.terminate()
                server.shutdown()


@pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs Chromium on PATH")
def test_a_strided_float16_kernel_runs_in_place(tmp_path):
    header, wgsl = subprocess.run([PRINTER], check=True, capture_output=True, text=True).stdout.split("\n", 1)
    groups, *parameters = map(int, header.split())
    storage = torch.linspace(1, 9, 78).half()
    x = storage[:77].view(7, 11)
    x[0, :4] = torch.tensor([-0.5, 3, 0, 2.5])
    x[1::2, 1::3] = torch.tensor([[-0.5, -2, 0, 3], [4, 0.1, math.nan, 1000], [0, -math.inf, 7, 1e-3]])

    job = {
        "wgsl": wgsl,
        "groups": groups,
        "parameters": parameters,
        "words": storage.view(torch.uint32).tolist(),
    }
    answer = run_in_browser(job, tmp_path)

    assert "error" not in answer, answer["error"]
    x[1::2, 1::3].pow_(x[0, :4].clone())
    actual = torch.tensor(answer["words"], dtype=torch.uint32).view(torch.float16)
    torch.testing.assert_close(actual, storage, rtol=0, atol=0, equal_nan=True)
