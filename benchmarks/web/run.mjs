// anygpu against jax-js, in Node on Dawn: `node run.mjs [--small]`. Each library has a process for each workload.
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { sizes } from "./workloads.mjs";

const ROUNDS = 5, CALLS = 10, WARM_UP_MS = 400;
const { values: { small, library, workload } } = parseArgs({
  options: { small: { type: "boolean" }, library: { type: "string" }, workload: { type: "string" } },
});

async function measure() {
  const { create, globals } = await import("webgpu");
  Object.assign(globalThis, globals);
  navigator.gpu = create([]);
  const { open, finish, free, read, workloads } = await import(`./${library}.mjs`);
  await open();
  const call = await workloads[workload](sizes(small));
  const timed = async (calls) => {
    const began = performance.now();
    // Every result stays until the clock stops, so that neither library can skip one.
    const results = [];
    while (results.length < calls) results.push(await call());
    await finish(results);
    const ms = (performance.now() - began) / calls, value = await read(results.at(-1));
    results.forEach(free);
    return { value, ms };
  };
  const first = await timed(1), { value } = await timed(1), rounds = [];
  for (const began = performance.now(); performance.now() - began < WARM_UP_MS; ) await timed(CALLS);
  while (rounds.length < ROUNDS) rounds.push((await timed(CALLS)).ms);
  console.log(JSON.stringify({ value, first: first.ms, steady: rounds.sort((a, b) => a - b)[ROUNDS >> 1] }));
  process.exit(0);
}

const inProcess = (library, workload) =>
  JSON.parse(execFileSync(process.execPath, [...process.argv.slice(1), "--library", library, "--workload", workload], { stdio: "pipe", encoding: "utf8" }));

function expectNear(name, value, expected) {
  if (!(Math.abs(value - expected) <= 1e-3 * Math.abs(expected))) throw new Error(`${name} gives ${value}, not ${expected}`);
}

async function compare() {
  const { workloads } = await import("./anygpu.mjs"), rows = {}, rounded = (x) => Number(x.toPrecision(3));
  for (const name of Object.keys(workloads)) {
    const [ours, theirs] = ["anygpu", "jax-js"].map((one) => inProcess(one, name));
    expectNear(name, ours.value, theirs.value);
    const figures = { "jax-js, ms": theirs.steady, "anygpu, ms": ours.steady, ratio: theirs.steady / ours.steady, "first call's ratio": theirs.first / ours.first };
    rows[name] = Object.fromEntries(Object.entries(figures).map(([column, x]) => [column, rounded(x)]));
  }
  console.table(rows);
  const ratios = Object.values(rows).map((row) => row.ratio);
  console.log("geometric mean", rounded(ratios.reduce((a, b) => a * b) ** (1 / ratios.length)));
}

// These need what encoder.py writes.
function compareEncoders() {
  const native = JSON.parse(readFileSync(new URL("encoder.json", import.meta.url))), rows = { "anygpu on Vulkan": { ms: native.steady } };
  for (const name of native.hasOnnx ? ["export", "onnxruntime-web"] : ["export"]) {
    const { value, steady } = inProcess("encoders", name);
    expectNear(name, value, native.value);
    rows[name] = { ms: steady, ratio: native.steady / steady };
  }
  console.table(rows);
}

if (library) await measure();
await compare();
compareEncoders();
