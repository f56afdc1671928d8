// Opens an export of format 1 or 2.
import { largestBinding } from "./buffers.js";
import { Gpu, requestDevice, whenMade } from "./gpu.js";
import { ARRAYS, allocate, program, valuesOf } from "./program.js";
import { Decoder, bytesOf, serialize } from "./safetensors.js";
import { fetchFile, stream, urlOf } from "./sources.js";

/** @import {Memory} from "./buffers.js" */
/** @import {Manifest, Options, Outputs, Port, Source, Tensor, Values} from "./manifest.js" */

/** @param {Port} port */
const lengthOf = (port) => bytesOf(port) / ARRAYS[port.dtype].BYTES_PER_ELEMENT;

/** @param {Port} port @param {any} given @param {number} i */
function checked(port, given, i) {
  const Kind = ARRAYS[port.dtype], input = `Input ${port.name ?? i}`;
  const values = port.dtype === "int64" && given instanceof Int32Array ? BigInt64Array.from(given, BigInt) : given;
  if (!(values instanceof Kind)) throw new TypeError(`${input} must be a ${Kind.name}, not ${given?.constructor?.name ?? given}.`);
  if (values.length !== lengthOf(port))
    throw new RangeError(`${input} has length ${values.length}, but its shape [${port.shape}] needs ${lengthOf(port)}.`);
  return port.dtype === "bool" ? Uint8Array.from(given, (x) => (x ? 1 : 0)) : values;
}

/** @param {object} given @param {(string | undefined)[]} known @param {string} kind */
function checkNames(given, known, kind) {
  const stray = Object.keys(given).find((name) => !known.includes(name));
  if (stray) throw new TypeError(`There is no ${kind} "${stray}", only [${known.filter(Boolean).join(", ")}].`);
}

/** @param {string | URL} folder @param {string} name */
function inFolder(folder, name) {
  const url = urlOf(folder);
  url.pathname = url.pathname.replace(/\/?$/, `/${name}`);
  return url;
}

/** @param {URL} url @returns {Promise<Manifest>} */
async function readManifest(url) {
  const manifest = await fetchFile(url).then((file) => file.json()).catch((cause) => {
    throw new Error(`There is no export at ${url}. Give load the URL of its folder. ${cause}`);
  });
  if (manifest.format === 1) return { ...manifest, functions: [{ ...manifest, name: "run", needs: [] }] };
  if (manifest.format !== 2) throw new Error(`This loader reads formats 1 and 2, not ${manifest.format}.`);
  return manifest;
}

/** @param {Manifest} manifest @param {GPUDevice} device */
function checkLimits({ buffers, functions }, device) {
  const steps = functions.flatMap((x) => Object.values(x.programs)).flatMap((plan) => plan.steps);
  for (const [limit, needs, offered] of /** @type {const} */ ([
    ["maxStorageBufferBindingSize", buffers, largestBinding(device)],
    ["maxStorageBuffersPerShaderStage", steps.map((step) => step.buffers.length), device.limits.maxStorageBuffersPerShaderStage],
  ])) {
    const needed = needs.reduce((a, b) => Math.max(a, b), 0);
    if (needed > offered) throw new Error(`The model needs a ${limit} of ${needed}, but this GPU offers ${offered}.`);
  }
}

/** Writes the tensors to their buffers as they arrive. It keeps a copy only of the state, for `reset`.
 * @param {Gpu} gpu @param {Manifest} manifest @param {Memory[]} memories @param {Source} source @param {Options["onProgress"]} report */
async function readWeights(gpu, { tensors, functions }, memories, source, report) {
  const initial = new Map(tensors.filter((x) => x.state).map((x) => [x, new Uint8Array(bytesOf(x))]));
  /** Whether each function has had its first call. @type {boolean[]} */
  let started = [];
  const decoder = new Decoder((entries, metadata) => {
    started = functions.map((_, i) => metadata.started?.split(",")[i] === "true");
    const stored = new Map(entries.map((x) => [x.name, x]));
    const wanted = new Map(tensors.filter((x) => !x.zeros || started.includes(true)).map((x) => [x.name, x]));
    for (const { name, dtype, shape } of wanted.values()) {
      if (stored.get(name)?.dtype !== dtype || `${stored.get(name)?.shape}` !== `${shape}`)
        throw new Error(`The weights are another model's: they have no ${name} of ${dtype} [${shape}].`);
    }
    return entries.map(({ name }) => wanted.get(name)).map((x) => x && ((piece, offset) => {
      if (gpu.failure) throw gpu.failure;
      gpu.write(memories[x.buffer], piece, offset);
      initial.get(x)?.set(piece, offset);
    }));
  }, report);
  await stream(source, gpu.device, (chunk) => decoder.push(chunk));
  decoder.finish();
  return { initial, started };
}

/** @param {Options | string | URL} given @param {(name: string) => URL} [beside] */
export async function open(given, beside) {
  /** @type {Options} */
  const options = typeof given === "string" || given instanceof URL ? { url: given } : given;
  checkNames(options, ["url", "weights", "onProgress", "device"], "option");
  const { url, weights, onProgress, device: shared } = options;
  const at = (url === undefined && beside) || ((name) => inFolder(url ?? ".", name));
  const manifest = await readManifest(at("manifest.json")), { tensors, functions: variants } = manifest;
  const device = shared ?? (await requestDevice(globalThis.navigator?.gpu)), gpu = new Gpu(device, (code) => manifest.faults[code - 1]);
  /** @type {Memory[]} */
  let memories = [];
  function dispose() {
    gpu.close(memories, new Error("The GPU device was lost to dispose(); load again."));
    if (!shared) device.destroy();
  }
  async function prepare() {
    checkLimits(manifest, device);
    memories = allocate(gpu, manifest.buffers);
    await whenMade(memories.map((memory) => gpu.buffers.slotOf(memory)));
    const compile = async (/** @type {number} */ i) => gpu.compile(await (await fetchFile(at(`kernels/${i}.wgsl`))).text());
    const [stored, ...kernels] = await Promise.all([
      readWeights(gpu, manifest, memories, weights ?? at("weights.safetensors"), onProgress),
      ...Array.from({ length: manifest.kernels }, (_, i) => compile(i)),
    ]);
    await whenMade(kernels);
    return { ...stored, kernels };
  }
  const { initial, started, kernels } = await prepare().catch((error) => {
    dispose();
    throw error;
  });
  const wasStarted = [...started], read = (/** @type {Tensor} */ x) => gpu.read(memories[x.buffer], bytesOf(x));
  const programs = variants.map(({ programs: { first, next } }) => [first ?? next, next].map((plan) => program(gpu, plan, kernels, memories)));

  /** @param {string} name @returns {(...given: (Values | Record<string, Values>)[]) => Promise<Outputs>} */
  const caller = (name) => async (/** @type {any[]} */ ...given) => {
    const own = variants.filter((x) => x.name === name), { inputs } = own[0];
    if (given.length === 1 && given[0]?.constructor === Object) {
      checkNames(given[0], inputs.map((port) => port.name), "input");
      given = inputs.map((port) => given[0][port.name ?? ""]);
    }
    if (given.length !== inputs.length) throw new TypeError(`The model takes ${inputs.length} inputs, not ${given.length}.`);
    const variant = own.find((x) => x.inputs.every((port, i) => lengthOf(port) === given[i]?.length) || own.length === 1);
    if (!variant) throw new RangeError(`${name} takes lengths ${own.map((x) => `[${x.inputs.map(lengthOf)}]`).join(" or ")}, not [${given.map((x) => x?.length)}].`);
    const values = variant.inputs.map((port, i) => checked(port, given[i], i)), number = variants.indexOf(variant);
    for (const i of variant.needs)
      if (!started[i]) throw new Error(`Call ${variants[i].name} with lengths [${variants[i].inputs.map(lengthOf)}] first: it makes state that this needs.`);
    const run = programs[number][+started[number]];
    started[number] = true;
    const results = /** @type {Outputs} */ (await run(values, variant.outputs));
    variant.outputs.forEach(({ name }, i) => name && !/^(\d+|length)$/.test(name) && (results[name] = results[i]));
    return results;
  };

  return {
    inputs: variants[0].inputs,
    outputs: variants[0].outputs,
    run: caller(variants[0].name),
    functions: Object.fromEntries(variants.map(({ name }) => [name, caller(name)])),
    async state() {
      const entries = [...initial.keys()].map(async (x) => /** @type {const} */ ([x.name, valuesOf(x, await read(x))]));
      return Object.fromEntries(await Promise.all(entries));
    },
    async reset() {
      if (gpu.failure) throw gpu.failure;
      Object.assign(started, wasStarted);
      for (const [x, bytes] of initial) gpu.write(memories[x.buffer], bytes);
    },
    save: () => serialize(tensors, { started: `${started}` }, read),
    dispose,
  };
}
