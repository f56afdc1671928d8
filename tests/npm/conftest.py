import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { create, globals } from "webgpu";
import * as torch from "anygpu";
Object.assign(globalThis, globals);
const { nn, optim } = torch, F = nn.functional, gpu = create([]);
"""


class Project:
    """A user's folder, with the packed package installed."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
        self.environment |= {
            "PATH": f"{sys.base_prefix}/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib",
            "VK_ADD_DRIVER_FILES": f"{sys.base_prefix}/share/vulkan/icd.d",
            "GALLIVM_PERF": "nopt",
        }

    def shell(self, *command):
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    def run(self, body, opens=True, **values):
        """Runs a module in Node, which sees `values` by name."""
        given = f"const {{{', '.join(values)}}} = {json.dumps(values)};"
        start = "const device = await torch.init({ gpu });" * opens
        (self.folder / "script.mjs").write_text(f"{PRELUDE}{given}{start}\n{body}\nprocess.exit(0);")
        return self.shell("node", "--expose-gc", "script.mjs")


@pytest.fixture(scope="session")
def project(tmp_path_factory, pytestconfig):
    project = Project(tmp_path_factory.mktemp("project"))
    (project.folder / "package.json").write_text('{"type": "module"}')
    packed = Path(pytestconfig.rootpath, "build/npm/anygpu.tgz")
    tools = "webgpu", "vite", "esbuild", "typescript"
    project.shell("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", packed, *tools)
    yield project
    shutil.rmtree(project.folder)
