// A function exported by anygpu. model.d.ts describes it.
import { DTYPES, Gpu, Program, bytesOf, fetchFile, valuesOf } from "./runtime.js";
import { parse, serialize } from "./safetensors.js";

/** @import {Plan, Port, Values} from "./runtime.js" */
/** @typedef {Port & {name: string, buffer: number, state: boolean, zeros: boolean}} Tensor */
/** @typedef {{format: number, inputs: Port[], outputs: Port[], tensors: Tensor[], buffers: number[],
 *   kernels: number, faults: string[], programs: {first?: Plan, next: Plan}}} Manifest */

const FORMAT = 1;

/** @param {Port} port @param {unknown} given @param {number} i */
function checked(port, given, i) {
  const [Kind] = DTYPES[port.dtype], length = bytesOf(port) / Kind.BYTES_PER_ELEMENT;
  const values = port.dtype === "int64" && given instanceof Int32Array ? BigInt64Array.from(given, BigInt) : given;
  if (!(values instanceof Kind))
    throw new TypeError(`Input ${i} must be a ${Kind.name}, not ${given?.constructor?.name ?? given}.`);
  if (values.length !== length)
    throw new RangeError(`Input ${i} has length ${values.length}, but its shape [${port.shape}] needs ${length}.`);
  return port.dtype === "bool" ? Uint8Array.from(/** @type {Uint8Array} */ (values), (x) => (x ? 1 : 0)) : values;
}

/** @param {Tensor} tensor @param {import("./safetensors.js").Stored | undefined} stored */
function bytesFor(tensor, stored) {
  const dtype = DTYPES[tensor.dtype][1];
  if (stored?.dtype !== dtype || `${stored.shape}` !== `${tensor.shape}` || stored.bytes.length !== bytesOf(tensor))
    throw new Error(`The weights are another model's: they have no ${tensor.name} of ${dtype} [${tensor.shape}].`);
  return stored.bytes;
}

/** @param {{weights?: ArrayBuffer | Uint8Array}} options */
export async function load({ weights } = {}) {
  /** @type {Manifest} */
  const manifest = await (await fetchFile("manifest.json")).json();
  if (manifest.format !== FORMAT) throw new Error(`This model.js reads format ${FORMAT}, not ${manifest.format}.`);
  const { inputs, outputs, tensors, programs } = manifest;
  const file = parse(new Uint8Array(weights ?? (await (await fetchFile("weights.safetensors")).arrayBuffer())));
  let started = file.metadata.started === "true";
  const stored = tensors.filter((tensor) => started || !tensor.zeros);
  const contents = stored.map((tensor) => bytesFor(tensor, file.tensors.get(tensor.name)));

  const gpu = await Gpu.open(manifest.buffers, Object.values(programs));
  const compile = async (/** @type {unknown} */ _, /** @type {number} */ i) =>
    gpu.compile(await (await fetchFile(`kernels/${i}.wgsl`)).text());
  const pipelines = await Promise.all(Array.from({ length: manifest.kernels }, compile));
  const buffers = await gpu.guard(() => manifest.buffers.map((bytes) => gpu.buffer(bytes)));
  const [first, next] = await gpu.guard(() => {
    stored.forEach((tensor, i) => gpu.write(buffers[tensor.buffer], contents[i]));
    return [programs.first, programs.next].map((plan) => plan && new Program(gpu, plan, pipelines, buffers, manifest.faults));
  });
  const read = (/** @type {Tensor[]} */ which) =>
    gpu.guard(() => gpu.read(which.map((tensor) => [buffers[tensor.buffer], bytesOf(tensor)])));

  return {
    inputs,
    outputs,
    /** @param {Values[]} given */
    async run(...given) {
      if (given.length !== inputs.length) throw new TypeError(`The model takes ${inputs.length} inputs, not ${given.length}.`);
      const values = inputs.map((port, i) => checked(port, given[i], i));
      const program = /** @type {Program} */ ((!started && first) || next);
      started = true;
      return program.run(values, outputs);
    },
    async state() {
      const state = tensors.filter((tensor) => tensor.state), bytes = await read(state);
      return Object.fromEntries(state.map((tensor, i) => [tensor.name, valuesOf(tensor, bytes[i])]));
    },
    async save() {
      const metadata = { started: `${started}` }, bytes = await read(tensors);
      const entry = (/** @type {Tensor} */ { name, dtype, shape }, /** @type {number} */ i) =>
        /** @type {const} */ ([name, { dtype: DTYPES[dtype][1], shape, bytes: new Uint8Array(bytes[i]) }]);
      return serialize({ tensors: new Map(tensors.map(entry)), metadata });
    },
    dispose() {
      gpu.device.destroy();
    },
  };
}
