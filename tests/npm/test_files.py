"""`load` and `save`, against the safetensors library."""

import gzip
import io
import json
import pickle
import struct
from pathlib import Path

import numpy
import pytest
import safetensors
import torch
from parity import SPECIALS
from safetensors.torch import load, load_file, save, save_file

INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
FLOATS = torch.float16, torch.bfloat16, torch.float32
HELPERS = """
import { createServer } from "node:http";
import { pathToFileURL } from "node:url";
/** A Response that arrives in chunks of these sizes, in turn. */
function chunked(bytes, sizes) {
  let at = 0, turn = 0;
  return new Response(new ReadableStream({
    pull: (out) => at < bytes.length
      ? out.enqueue(bytes.subarray(at, (at += sizes[turn++ % sizes.length]))) : out.close(),
  }));
}
async function serve(answer) {
  const server = createServer(answer);
  await new Promise((resume) => server.listen(0, "127.0.0.1", resume));
  return `http://127.0.0.1:${server.address().port}`;
}
"""


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_every_source_gives_the_librarys_tensors(project):
    tensors = {str(dtype): torch.randint(-99, 99, (3, 7)).to(dtype) for dtype in (*INTEGERS, *FLOATS)}
    tensors |= {"long": torch.randn(700_001), "odd": torch.rand(1_100_003) < 0.5, "empty": torch.ones(0, 2)}
    tensors |= {"__proto__": torch.tensor(2.5), "é 模": torch.ones(1)}
    save_file(tensors, project.folder / "a #1%.safetensors", {"note": "x" * 1_200_000})
    script = """
        const name = "a #1%.safetensors", bytes = readFileSync(name);
        const shifted = Buffer.concat([Buffer.alloc(3), bytes]).subarray(3);
        const url = await serve((_, response) => response.end(bytes));
        const inMemory = [bytes, shifted, new Uint8Array(bytes).buffer];
        const sources = [...inMemory, new Blob([bytes]), chunked(bytes, [1, 5, 70001, 3, 1500000]), url,
          new URL(url), fetch(url), name, pathToFileURL(name), Promise.resolve(bytes)];
        for (const [i, source] of sources.entries()) {
          const seen = [], loaded = torch.load(source, { onProgress: (progress) => seen.push(progress) });
          assert.equal(loaded instanceof Promise, !inMemory.includes(source));
          const state = await loaded;
          assert(seen.length > 3 && seen.every((x, k) => x.loaded > (seen[k - 1]?.loaded ?? 0)));
          assert.deepEqual(seen.at(-1), { loaded: total, total });
          writeFileSync(`${i}.safetensors`, await torch.save(i % 2 ? new Map(Object.entries(state)) : state));
          Object.values(state).forEach((x) => x.dispose());
        }
        console.log(sources.length);
    """
    for i in range(int(project.run(HELPERS + script, total=sum(x.nbytes for x in tensors.values())))):
        same(load_file(project.folder / f"{i}.safetensors"), tensors)


def test_casts_round_as_pytorchs_do(project):
    patterns = torch.arange(-(2**15), 2**15).short()
    halves = patterns.view(torch.float16).float()
    ties = torch.cat([(halves[1:] + halves[:-1]) / 2, ((patterns.int() << 16) + 0x8000).view(torch.float32)])
    near = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    tensors = {
        "float16": patterns.view(torch.float16).clone(),
        "bfloat16": patterns.view(torch.bfloat16).clone(),
        "float32": torch.cat([*near, torch.tensor([*SPECIALS, 65519.9, 65520])]),
        "float64": torch.randn(140_001, dtype=torch.float64)
        * 2.0 ** torch.randint(-160, 135, (140_001,)).double(),
        "labels": torch.arange(3),
    }
    save_file(tensors, project.folder / "floats.safetensors")
    choices = [None, "float16", "bfloat16", "float32"]
    script = """
        for (const dtype of choices) {
          const shifted = Buffer.concat([Buffer.alloc(1), readFileSync("floats.safetensors")]).subarray(1);
          const source = dtype === "float16" ? shifted : "floats.safetensors";
          const state = await torch.load(source, dtype ? { dtype } : {});
          writeFileSync(`${dtype ?? "None"}.safetensors`, await torch.save(state));
        }
        const some = await torch.load("floats.safetensors", { keys: (name) => name.startsWith("f"),
          dtype: (name) => (name === "float32" ? "bfloat16" : undefined) });
        assert.deepEqual(Object.fromEntries(Object.entries(some).map(([name, x]) => [name, x.dtype])),
          { float16: "float16", float32: "bfloat16", float64: "float32" });
    """
    project.run(script, choices=choices)
    for choice in choices:
        default = {"float64": torch.float32}
        dtypes = {name: getattr(torch, choice) for name in tensors if "float" in name} if choice else default
        expected = {name: x.to(dtypes.get(name, x.dtype)) for name, x in tensors.items()}
        actual = load_file(project.folder / f"{choice}.safetensors")
        same(actual, expected)
        assert all(
            ((x.signbit() == actual[name].signbit()) | x.isnan()).all() for name, x in expected.items()
        )


def written_by(write, *arguments):
    file = io.BytesIO()
    write(file, *arguments)
    return file.getvalue()


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def test_a_bad_file_is_named_and_leaves_nothing_behind(project):
    state = {"first": torch.ones(300), "second": torch.ones(300)}
    good, entry = save(state), {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    files = [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n<!doctype html>" + b"<p>Not found</p>" * 9, "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"e1" * 32 + b"\nsize 35\n", "Git LFS"),
        (written_by(lambda file: torch.save(state, file)), "zip archive.*torch.save"),
        (written_by(lambda file: torch.save(state, file, _use_new_zipfile_serialization=False)), "pickle"),
        (pickle.dumps(list(range(99))), "pickle"),
        (written_by(numpy.save, numpy.ones(3)), "NumPy"),
        (b"GGUF\3\0\0\0" + bytes(99), "GGUF"),
        (gzip.compress(good), "gzip"),
        (json.dumps({"weight_map": {}}, indent=2).encode(), "JSON"),
        (b"Entry not found" * 9, "does not begin with a header"),
        (good[:5], "ends inside its header"),
        (good[:40], "ends inside its header"),
        (good[:-1500], "ends inside first"),
        (good[:-1], "ends inside second"),
        (good + b"\n", "goes on after"),
        (good.replace(b'"dtype":', b'"dtype" '), "not JSON"),
        (with_header({"x": entry | {"shape": [2]}}, bytes(4)), "x has 4 bytes"),
        (with_header({"x": entry | {"shape": [-1]}}, bytes(4)), "describe x"),
        (with_header({"x": entry, "y": entry}, bytes(4)), "does not begin where"),
    ]
    for file, _ in files:
        with pytest.raises(safetensors.SafetensorError):
            load(file)
    scaled = save({"kept": torch.ones(2), "small": torch.ones(2).to(torch.float8_e4m3fn)})
    script = """
        const before = torch.stats().allocated_bytes, whole = Buffer.from(good, "hex");
        for (const [hex, message] of files) {
          const bytes = Buffer.from(hex, "hex");
          assert.throws(() => torch.load(bytes), new RegExp(message));
          await assert.rejects(torch.load(chunked(bytes, [3, 50])), new RegExp(message));
        }
        const url = await serve((request, response) => {
          response.writeHead(request.url === "/cut" ? 200 : 404, { "content-length": whole.length });
          response.write(whole.subarray(0, 1500), () => setTimeout(() => response.destroy(), 50));
        });
        const fail = () => { throw new Error("mine"); }, used = new Response(whole);
        await used.arrayBuffer();
        for (const [source, options, message] of [
          [`${url}/cut`, {}, /could not be read to its end/],
          [`${url}/missing`, {}, /missing: status 404/],
          [fetch(`${url}/missing`), {}, /missing: status 404/],
          ["missing.safetensors", {}, /no such file.*missing.safetensors/],
          [used, {}, /read already/],
          [Buffer.from(scaled, "hex"), {}, /small is stored as F8_E4M3/],
          [whole, { keys: ["first", "third"] }, /no third/],
          [whole, { dtype: "int32" }, /float16/],
          [new Blob([whole]), { onProgress: fail }, /mine/],
          [{}, {}, /Blob/],
          [whole, { key: [] }, /no option "key"/],
          [whole, { dtype: () => "int32" }, /float16/],
        ]) await assert.rejects(async () => torch.load(source, options), message);
        assert.equal(torch.stats().allocated_bytes, before);

        const { kept, ...rest } = torch.load(Buffer.from(scaled, "hex"), { keys: ["kept"] });
        assert.deepEqual([await kept.tolist(), rest], [[1, 1], {}]);
        for (const [state, message] of [
          [new nn.Linear(1, 1), /state_dict/],
          [Promise.resolve({ kept }), /Promise/],
          [{ model: new nn.Linear(1, 1) }, /model is/],
          [{ __metadata__: kept }, /__metadata__/],
        ]) await assert.rejects(async () => torch.save(state), message);
    """
    listed = [(file.hex(), message) for file, message in files]
    project.run(HELPERS + script, files=listed, good=good.hex(), scaled=scaled.hex())


def test_a_tensor_over_the_limit_streams_in_as_float16_or_in_parts(project):
    """No more than a few pieces of it are ever on the host."""
    script = """
        await torch.init({ device: await (await gpu.requestAdapter()).requestDevice() });
        const chunk = (value) => new Uint8Array(new Float32Array(1 << 18).fill(value).buffer), count = 130;
        let sent = 0, most = 0;
        const file = () => new Response(new ReadableStream({
          start: (out) => ((sent = 0), out.enqueue(Buffer.from(header, "hex"))),
          pull: (out) =>
            sent++ < count ? out.enqueue(chunk(sent).subarray(sent === count ? 1024 : 0)) : out.close(),
        }));
        await assert.rejects(torch.load(file()), /table takes 136313856 bytes.*dtype: "float16"/);
        const measure = () =>
          sent % 16 || (gc(), (most = Math.max(most, process.memoryUsage().arrayBuffers)));
        const { table } = await torch.load(file(), { dtype: "float16", onProgress: measure });
        assert(most > 0 && most < 40e6, `${most}`);
        assert.deepEqual(await table.index("::14790", -1).tolist(), [1, 44, 87, 130]);
        table.dispose();
        const { table: [head, tail] } = await torch.load(file(), { split: true });
        assert.deepEqual([head.dtype, head.shape, tail.shape], ["float32", [43688, 768], [685, 768]]);
        assert.deepEqual(await torch.cat([head.index(-1), tail.index(":", 0)]).tolist(), seam);
    """
    header = with_header({"table": {"dtype": "F32", "shape": [44373, 768], "data_offsets": [0, 136313856]}})
    places = [*range(43687 * 768, 43688 * 768), *range(43688 * 768, 44373 * 768, 768)]
    project.run(script, opens=False, header=header.hex(), seam=[1 + (place >> 18) for place in places])


def test_a_write_does_not_overtake_what_reads_its_buffer(project):
    project.run("""
        const file = await torch.save({ x: torch.full([64], 7) }), sums = [];
        const total = (x) => x.cumsum(0).index(-1).item();
        for (let i = 1; i <= 40; ++i) {
          // The first sum waits for its kernel, while the file gets its input's buffer.
          torch.scope(() => void sums.push(total(torch.tensor(new Float32Array(64).fill(i)))));
          torch.scope(() => void sums.push(total(torch.load(file).x)));
        }
        assert.deepEqual(await Promise.all(sums), sums.map((_, i) => 64 * (i % 2 ? 7 : i / 2 + 1)));
    """)


def test_a_file_that_an_earlier_release_saved_opens(project):
    script = """
        const state = torch.load(readFileSync(path)), values = {};
        for (const [name, x] of Object.entries(state)) values[name] = [x.dtype, x.shape, await x.tolist()];
        assert.deepEqual(values, { mask: ["bool", [3], [true, false, true]], empty: ["float32", [0, 2], []],
          weight: ["float32", [1, 2], [[1.5, -2]]], count: ["int64", [], 7] });
    """
    project.run(script, path=str(Path(__file__).with_name("stored") / "package.safetensors"))
