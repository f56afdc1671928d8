"""An export in a bundled project, alone and through the package."""

import shutil

import pytest
import torch
from parity import DEVICE

from torch_anygpu import export_web

RUN = "window.result = opened.then((model) => model.run(new Float32Array([1, 2]))).then(({ y }) => [...y]);"
ESBUILD = "esbuild", "site/main.js", "--bundle", "--format=esm", "--outdir=site/dist"
VITE = "vite", "build", "site"


@pytest.mark.parametrize(
    ("source", "bundler"),
    [
        ("import { load } from './model/model.js'; const opened = load();", VITE),
        ("import { load } from './model/model.js'; const opened = load('/served/');", ESBUILD),
        (
            "import * as torch from 'anygpu'; "
            "const opened = torch.init().then(() => torch.load_export('served'));",
            VITE,
        ),
    ],
)
def test_an_export_runs_after_bundling(project, page, source, bundler):
    site, weights = project.folder / "site", torch.tensor([3.0, 4], device=DEVICE)
    shutil.rmtree(site, ignore_errors=True)
    export_web(lambda x: {"y": (x * weights).cumsum(0)}, (torch.zeros(2, device=DEVICE),), site / "model")
    (site / "main.js").write_text(source + RUN)
    (site / "index.html").write_text('<script type="module" src="./main.js"></script>')
    project.shell("npx", *bundler)
    if "served" in source:
        shutil.copytree(site / "model", site / "dist/served")
    if bundler is ESBUILD:
        shutil.copy(site / "index.html", site / "dist")
    with page.showing(site / "dist"):
        page.wait_for("window.result !== undefined")
        assert page.run("return await result") == [3, 11]
