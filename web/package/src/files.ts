import { largestBinding } from "../../buffers.js";
import { whenMade } from "../../gpu.js";
import type { Progress, Source } from "../../manifest.js";
import { Decoder, bytesOf as sizeOf, serialize } from "../../safetensors.js";
import type { Entry, Sink } from "../../safetensors.js";
import { bytesIn, stream } from "../../sources.js";
import { flattened, nested } from "./checkpoints.js";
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

/**
 * The bytes of a safetensors file, with the values that the tensors have now. The state is tensors by name, or a checkpoint of
 * tensors, numbers and text in nested arrays, objects and maps.
 */
export async function save(state: object): Promise<Uint8Array<ArrayBuffer>> {
  const { tensors, metadata } = flattened(state);
  const entries = [...tensors].map(([name, tensor]) => ({ name, dtype: tensor.dtype, shape: tensor.shape, tensor }));
  return serialize(entries, { format: "pt", ...metadata }, ({ tensor }) => bytesOf(tensor));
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
function decoderInto(tensors: Map<string, Tensor>, metadata: Record<string, string>, { keys = () => true, dtype, onProgress }: LoadOptions): Decoder {
  return new Decoder((entries, stored) => {
    Object.assign(metadata, stored);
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

/** The tensors of a safetensors file that is in memory, or the checkpoint that `save` was given. */
export function load<State = StateDict>(file: ArrayBufferLike | ArrayBufferView, options?: LoadOptions): NoInfer<State>;
/** The tensors of a safetensors file, which go to the GPU piece by piece as it arrives. In Node, text may be a path. */
export function load<State = StateDict>(file: Blob | Response | URL | string | Promise<Source>, options?: LoadOptions): Promise<NoInfer<State>>;
export function load(file: Source | Promise<Source>, options: LoadOptions = {}): unknown {
  const { gpu, memories } = core(), tensors = new Map<string, Tensor>(), metadata = {};
  const decoder = decoderInto(tensors, metadata, options), bytes = bytesIn(file);
  function giveUp(error: unknown): never {
    for (const x of tensors.values()) x.dispose();
    gpu.buffers.trim();
    throw error;
  }
  async function arriving(): Promise<unknown> {
    await stream(file, gpu.device, (chunk) => decoder.push(chunk));
    decoder.finish();
    await whenMade([...[...tensors.values()].map((x) => gpu.buffers.slotOf(memories.get(x.storage.block)!)), gpu]);
    return nested(tensors, metadata);
  }
  if (!bytes) return arriving().catch(giveUp);
  try {
    decoder.push(bytes);
    decoder.finish();
    return nested(tensors, metadata);
  } catch (error) {
    giveUp(error);
  }
}
