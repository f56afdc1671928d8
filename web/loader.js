// Opens an export of format 1 or 2.
import { DTYPES, Gpu, Program, bytesOf, fetchFile, valuesOf } from "./runtime.js";
import { parse, serialize } from "./safetensors.js";

/** @import {Manifest, Options, Outputs, Port, Tensor, Values} from "./manifest.js" */

/** @param {Port} port */
const lengthOf = (port) => bytesOf(port) / DTYPES[port.dtype][0].BYTES_PER_ELEMENT;

/** @param {Port} port @param {any} given @param {number} i */
function checked(port, given, i) {
  const [Kind] = DTYPES[port.dtype], input = `Input ${port.name ?? i}`;
  const values = port.dtype === "int64" && given instanceof Int32Array ? BigInt64Array.from(given, BigInt) : given;
  if (!(values instanceof Kind)) throw new TypeError(`${input} must be a ${Kind.name}, not ${given?.constructor?.name ?? given}.`);
  if (values.length !== lengthOf(port))
    throw new RangeError(`${input} has length ${values.length}, but its shape [${port.shape}] needs ${lengthOf(port)}.`);
  return port.dtype === "bool" ? Uint8Array.from(given, (x) => (x ? 1 : 0)) : values;
}

/** @param {URL} url @param {number} total @param {Options["onProgress"]} report */
async function download(url, total, report) {
  let loaded = 0;
  const counted = (await fetchFile(url)).body?.pipeThrough(new TransformStream({
    transform(chunk, out) {
      out.enqueue(chunk);
      report?.({ loaded: Math.min((loaded += chunk.length), total), total });
    },
  }));
  return new Response(counted).arrayBuffer();
}

/** @param {Options | string | URL} given @param {(name: string) => URL} [beside] */
export async function open(given, beside) {
  /** @type {Options} */
  const { url, weights, onProgress, device } = typeof given === "string" || given instanceof URL ? { url: given } : given;
  const at = (url === undefined && beside) || ((name) => new URL(`${url}`.replace(/\/?$/, `/${name}`), globalThis.location?.href));
  /** @type {Manifest} */
  const manifest = await fetchFile(at("manifest.json")).then((file) => file.json()).catch((cause) => {
    throw new Error(`There is no export at ${at("manifest.json")}. Give load the URL of its folder. ${cause}`);
  });
  if (![1, 2].includes(manifest.format)) throw new Error(`This loader reads formats 1 and 2, not ${manifest.format}.`);
  const { tensors, functions: variants = [{ ...manifest, name: "run", needs: [] }] } = manifest;
  const gpu = await Gpu.open(manifest.buffers, variants.flatMap((x) => Object.values(x.programs)), device);
  const total = tensors.reduce((sum, x) => sum + (x.zeros ? 0 : bytesOf(x)), 0);
  const [file, ...pipelines] = await Promise.all([
    weights ?? download(at("weights.safetensors"), total, onProgress),
    ...Array.from({ length: manifest.kernels }, async (_, i) => gpu.compile(await (await fetchFile(at(`kernels/${i}.wgsl`))).text())),
  ]);
  const { metadata, tensors: stored } = parse(new Uint8Array(file));
  const wasStarted = variants.map((_, i) => metadata.started?.split(",")[i] === "true"), started = [...wasStarted];
  const contents = tensors.map((x) => {
    if (x.zeros && !started.includes(true)) return new Uint8Array(bytesOf(x));
    const dtype = DTYPES[x.dtype][1], found = stored.get(x.name);
    if (found?.dtype !== dtype || `${found.shape}` !== `${x.shape}` || found.bytes.length !== bytesOf(x))
      throw new Error(`The weights are another model's: they have no ${x.name} of ${dtype} [${x.shape}].`);
    return found.bytes;
  });
  stored.clear();
  const buffers = await gpu.guard(() => manifest.buffers.map((bytes) => gpu.buffer(bytes)));
  const programs = await gpu.guard(() => {
    tensors.forEach((x, i) => gpu.write(buffers[x.buffer], contents[i]));
    return variants.map(({ programs: { first, next } }) =>
      [first ?? next, next].map((plan) => new Program(gpu, plan, pipelines, buffers, manifest.faults)));
  });
  const state = tensors.filter((x) => x.state), initial = contents.splice(0).filter((_, i) => tensors[i].state).map((x) => x.slice());
  const read = (/** @type {Tensor[]} */ which) => gpu.guard(() => gpu.read(which.map((x) => [buffers[x.buffer], bytesOf(x)])));

  /** @param {string} name @returns {(...given: (Values | Record<string, Values>)[]) => Promise<Outputs>} */
  const caller = (name) => async (/** @type {any[]} */ ...given) => {
    const own = variants.filter((x) => x.name === name), { inputs } = own[0];
    if (given.length === 1 && given[0]?.constructor === Object) given = inputs.map((port) => given[0][port.name ?? ""]);
    if (given.length !== inputs.length) throw new TypeError(`The model takes ${inputs.length} inputs, not ${given.length}.`);
    const variant = own.find((x) => x.inputs.every((port, i) => lengthOf(port) === given[i]?.length) || own.length === 1);
    if (!variant) throw new RangeError(`${name} takes lengths ${own.map((x) => `[${x.inputs.map(lengthOf)}]`).join(" or ")}, not [${given.map((x) => x?.length)}].`);
    const values = variant.inputs.map((port, i) => checked(port, given[i], i)), number = variants.indexOf(variant);
    for (const i of variant.needs)
      if (!started[i]) throw new Error(`Call ${variants[i].name} with lengths [${variants[i].inputs.map(lengthOf)}] first: it makes state that this needs.`);
    const program = programs[number][+started[number]];
    started[number] = true;
    const results = /** @type {Outputs} */ (await program.run(values, variant.outputs));
    variant.outputs.forEach(({ name }, i) => name && !/^(\d+|length)$/.test(name) && (results[name] = results[i]));
    return results;
  };

  return {
    inputs: variants[0].inputs,
    outputs: variants[0].outputs,
    run: caller(variants[0].name),
    functions: Object.fromEntries(variants.map(({ name }) => [name, caller(name)])),
    async state() {
      const bytes = await read(state);
      return Object.fromEntries(state.map((x, i) => [x.name, valuesOf(x, bytes[i])]));
    },
    async reset() {
      Object.assign(started, wasStarted);
      await gpu.guard(() => state.forEach((x, i) => gpu.write(buffers[x.buffer], initial[i])));
    },
    async save() {
      const metadata = { started: `${started}` }, bytes = await read(tensors);
      const entries = tensors.map(({ name, dtype, shape }, i) => /** @type {const} */ ([name, { dtype: DTYPES[dtype][1], shape, bytes: new Uint8Array(bytes[i]) }]));
      return serialize({ tensors: new Map(entries), metadata });
    },
    dispose() {
      gpu.loss = new Error("The GPU device was lost to dispose(); load again.");
      for (const owned of device ? buffers : [gpu.device]) owned.destroy();
    },
  };
}
