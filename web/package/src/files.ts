import { largestBinding } from "../../buffers.js";
import { whenMade } from "../../gpu.js";
import type { Progress, Source } from "../../manifest.js";
import { Decoder, bytesOf as sizeOf, serialize } from "../../safetensors.js";
import type { Entry, Sink } from "../../safetensors.js";
import { bytesIn, stream } from "../../sources.js";
import { core } from "./device.js";
import { DTYPES } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { cast } from "./floats.js";
import type { Float } from "./floats.js";
import type { StateDict } from "./nn/module.js";
import { checkedShape } from "./shapes.js";
import { Tensor } from "./tensor.js";
import { bytesOf } from "./transfers.js";

export interface LoadOptions {
  /** The tensors to load: their names, or a test of a name. The others take no memory. */
  keys?: readonly string[] | ((name: string) => boolean);
  /** What floats become, or a function that says so for each by its name. By default they stay as they are, and float64 becomes float32. */
  dtype?: Float | ((name: string) => Float | undefined);
  /** Called as the file arrives. */
  onProgress?: (progress: Progress) => void;
}

const FLOATS: unknown[] = ["float16", "bfloat16", "float32"];
const kindOf = (x: unknown): string => (x as object | null)?.constructor?.name ?? `${x}`;

/** The bytes of a safetensors file, with the values that the tensors have now. */
export async function save(state: StateDict | ReadonlyMap<string, Tensor>): Promise<Uint8Array<ArrayBuffer>> {
  const isPlain = typeof state === "object" && state !== null && (Array.isArray(state) || [Object.prototype, null].includes(Object.getPrototypeOf(state)));
  if (!isPlain && !(state instanceof Map))
    throw new TypeError(`save takes tensors by name, in an object or a Map such as a module's state_dict(), not a ${kindOf(state)}.`);
  const entries = (state instanceof Map ? [...state] : Object.entries(state)).map(([name, x]: [unknown, unknown]) => {
    if (typeof name !== "string" || name === "__metadata__") throw new TypeError(`A tensor cannot be saved under the key ${name}.`);
    if (!(x instanceof Tensor)) throw new TypeError(`A safetensors file holds only tensors, each under its own key, but ${name} is a ${kindOf(x)}.`);
    return { name, dtype: x.dtype, shape: x.shape, tensor: x };
  });
  return serialize(entries, { format: "pt" }, ({ tensor }) => bytesOf(tensor));
}

/** The dtype that a stored tensor gets. It throws if the tensor cannot be had. */
function dtypeFor({ name, dtype: stored, shape }: Entry, choice: LoadOptions["dtype"]): DType {
  let dtype = (stored === "float64" ? "float32" : stored) as DType;
  if (!Object.hasOwn(DTYPES, dtype))
    throw new TypeError(`${name} is stored as ${stored}, which anygpu does not have in JavaScript. Leave it out with { keys }.`);
  if (FLOATS.includes(dtype)) {
    dtype = (typeof choice === "function" ? choice(name) : choice) ?? dtype;
    if (!FLOATS.includes(dtype)) throw new TypeError(`The dtype of ${name} must be one of ${FLOATS.join(", ")}, not ${dtype}.`);
  }
  const bytes = sizeOf({ dtype, shape: checkedShape(shape) }), limit = largestBinding(core().gpu.device);
  if (bytes <= limit) return dtype;
  const advice = dtype === "float32" && bytes / 2 <= limit ? ' Load it with { dtype: "float16" }.' : "";
  throw new RangeError(`${name} takes ${bytes} bytes as ${dtype}, and this device allows a tensor ${limit}.${advice}`);
}

/** Casts the pieces of a stored tensor, and writes them to `x`. */
function sinkInto(x: Tensor, stored: Entry): Sink {
  const { gpu, memories } = core(), memory = memories.get(x.storage.block)!;
  if (x.dtype === stored.dtype) return (piece, offset) => gpu.write(memory, piece, offset);
  return (piece, offset) => {
    const bytes = cast(piece, stored.dtype as Float, x.dtype as Float);
    if (bytes.length > 0) gpu.write(memory, bytes, offset * (bytes.length / piece.length));
  };
}

/** It checks the whole header before it makes any tensor. */
function decoderInto(tensors: Map<string, Tensor>, { keys = () => true, dtype, onProgress }: LoadOptions): Decoder {
  return new Decoder((entries) => {
    const missing = typeof keys === "function" ? [] : keys.filter((key) => !entries.some(({ name }) => name === key));
    if (missing.length > 0) throw new RangeError(`The file has no ${missing.join(", ")}.`);
    const isWanted = typeof keys === "function" ? keys : (name: string) => keys.includes(name);
    const dtypes = entries.map((entry) => (isWanted(entry.name) ? dtypeFor(entry, dtype) : undefined));
    return entries.map((entry, i) => {
      if (!dtypes[i]) return undefined;
      tensors.set(entry.name, Tensor.empty(entry.shape, dtypes[i]));
      return sinkInto(tensors.get(entry.name)!, entry);
    });
  }, onProgress);
}

/** The tensors of a safetensors file that is in memory. */
export function load(file: ArrayBufferLike | ArrayBufferView, options?: LoadOptions): StateDict;
/** The tensors of a safetensors file, which go to the GPU piece by piece as it arrives. In Node, text may be a path. */
export function load(file: Blob | Response | URL | string | Promise<Source>, options?: LoadOptions): Promise<StateDict>;
export function load(file: Source | Promise<Source>, options: LoadOptions = {}): StateDict | Promise<StateDict> {
  const { gpu, memories } = core(), tensors = new Map<string, Tensor>(), decoder = decoderInto(tensors, options), bytes = bytesIn(file);
  function giveUp(error: unknown): never {
    for (const x of tensors.values()) x.dispose();
    gpu.buffers.trim();
    throw error;
  }
  async function arriving(): Promise<StateDict> {
    await stream(file, gpu.device, (chunk) => decoder.push(chunk));
    decoder.finish();
    await whenMade([...[...tensors.values()].map((x) => gpu.buffers.slotOf(memories.get(x.storage.block)!)), gpu]);
    return Object.fromEntries(tensors);
  }
  if (!bytes) return arriving().catch(giveUp);
  try {
    decoder.push(bytes);
    decoder.finish();
    return Object.fromEntries(tensors);
  } catch (error) {
    giveUp(error);
  }
}
