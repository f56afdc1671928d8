"""An export in a bundled project, alone and through the package."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from parity import DEVICE

from torch_anygpu import export_web

RUN = "window.result = opened.then((model) => model.run(new Float32Array([1, 2]))).then(({ y }) => [...y]);"
ESBUILD = "esbuild", "site/main.js", "--bundle", "--format=esm", "--outdir=site/dist"
VITE = "vite", "build", "site"
STORED = Path(__file__).with_name("stored")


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


@pytest.mark.parametrize("form", [1, 2])
def test_exports_of_earlier_releases_open_with_their_saved_state(project, form):
    """Each takes a step of SGD towards its input. Its saved file is from after two steps."""
    weight, target = torch.nn.Parameter(torch.tensor([1.0, -2, 3])), torch.tensor([4.0, 5, 6])
    optimizer, expected = torch.optim.SGD([weight], 0.25, 0.5, dampening=0.5), []
    for _ in range(4):
        weight.grad = weight.detach() - target
        optimizer.step()
        expected.append(weight.tolist())
    script = """
        const step = async (model) => [...(await model.run(new Float32Array([4, 5, 6])))[0]];
        const fresh = await torch.load_export(folder), saved = readFileSync(`${folder}/saved.safetensors`);
        assert.deepEqual([await step(fresh), await step(fresh)], expected.slice(0, 2));
        assert.deepEqual(Buffer.from(await fresh.save()), saved);
        for (const weights of [saved, `${folder}/saved.safetensors`]) {
          const resumed = await torch.load_export(new URL(url), { weights });
          assert.deepEqual([await step(resumed), await step(resumed)], expected.slice(2));
          await resumed.reset();
          assert.deepEqual(await step(resumed), expected[2]);
          resumed.dispose();
          await assert.rejects(step(resumed), /dispose/);
        }
        await fresh.reset();
        assert.deepEqual(await step(fresh), expected[0]);
    """
    folder = STORED / f"format{form}"
    project.run(script, folder=str(folder), url=folder.as_uri(), expected=expected)


def test_a_failed_load_names_its_cause_and_frees_its_buffers(project):
    script = """
        const live = new Set(), make = device.createBuffer.bind(device);
        device.createBuffer = (wish) => {
          const buffer = make(wish), destroy = buffer.destroy.bind(buffer);
          live.add(Object.assign(buffer, { destroy: () => (live.delete(buffer), destroy()) }));
          return buffer;
        };
        const saved = readFileSync(`${folder}/saved.safetensors`);
        for (const [weights, message] of [
          [saved.subarray(0, -3), /ends inside/],
          [new Blob(["<html><body>Not found</body></html>"]), /HTML/],
          [`${folder}/../package.safetensors`, /another model's/],
        ]) await assert.rejects(torch.load_export(folder, { weights }), message);
        await assert.rejects(torch.load_export("nowhere"), /no export at file:.*nowhere.manifest.json/);
        const model = await torch.load_export(folder);
        await model.functions.peek();
        model.dispose();
        assert.equal(live.size, 0);
        assert.equal(await torch.ones([3]).sum().item(), 3);
    """
    project.run(script, folder=str(STORED / "format2"))


def test_a_long_step_is_cut_into_several_submits(project):
    folder, x = project.folder / "long", torch.randn(1 << 21)
    export_web(lambda x: x * 2 + 1, (x.to(DEVICE),), folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    (step,) = manifest["functions"][0]["programs"]["next"]["steps"]
    assert step["work"] >= 2 * x.nbytes and step["groups"] > 512
    step["work"] <<= 20  # as if each element took that much longer
    (folder / "manifest.json").write_text(json.dumps(manifest))
    script = """
        const model = await torch.load_export("long"), submit = device.queue.submit.bind(device.queue);
        let submits = 0;
        device.queue.submit = (commands) => (++submits, submit(commands));
        const x = Float32Array.from({ length: 1 << 21 }, (_, i) => i), [y] = await model.run(x);
        assert(y.every((value, i) => value === 2 * i + 1));
        assert.equal(submits, Math.ceil(groups / 256));
    """
    project.run(script, groups=step["groups"])


def test_the_runtime_of_an_export_is_small(project):
    export_web(torch.neg, (torch.zeros(2, device=DEVICE),), project.folder / "small")
    bundle = project.shell("npx", "esbuild", "small/model.js", "--bundle", "--minify", "--format=esm")
    assert len(bundle.encode()) < 20_000
