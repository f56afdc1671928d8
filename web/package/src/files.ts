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
import { declared } from "./operator.js";
import { checkedShape, range } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { defineType } from "./signature.js";
import { Tensor } from "./tensor.js";
import { bytesOf } from "./transfers.js";

declare module "./signature_types.js" {
  interface Types {
    Bytes: ArrayBufferLike | ArrayBufferView;
    Blob: Blob;
    Response: Response;
    URL: URL;
    Promise: Promise<Source>;
    OnProgress: (progress: Progress) => void;
    /** Tensors by name, or a checkpoint. */
    State: object;
    SavedBytes: Uint8Array<ArrayBuffer>;
  }
}
defineType("Bytes", (x) => bytesIn(x) !== undefined);
defineType("OnProgress", (x) => typeof x === "function");
defineType("State", (x) => typeof x === "object" && x !== null);
for (const name of ["Blob", "Response", "URL", "Promise"] as const) defineType(name, (x) => x instanceof globalThis[name]);

/** @internal */
export const SOURCE = "Bytes | Blob | Response | URL | string";

export interface LoadOptions {
  /** The tensors to load: their names, or a test of a name. The others take no memory. */
  keys?: readonly string[] | ((name: string) => boolean);
  /** What floats become, or a function that says so for each by its name. By default they stay as they are, and float64 becomes float32. */
  dtype?: Float | ((name: string) => Float | undefined);
  /** Whether a tensor that is too large for the device comes as an array of parts, split along its first dimension. */
  split?: boolean;
  /** Called as the file arrives. */
  onProgress?: (progress: Progress) => void;
}

const FLOATS: unknown[] = ["float16", "bfloat16", "float32"];

/**
 * The bytes of a safetensors file, with the values that the tensors have now. The state is tensors by name, or a checkpoint of
 * tensors, numbers and text in nested arrays, objects and maps.
 */
export const save = declared("save", "(state: State) => Promise<SavedBytes>")(async ({ state }) => {
  const { tensors, metadata } = flattened(state);
  const entries = [...tensors].map(([name, tensor]) => ({ name, dtype: tensor.dtype, shape: tensor.shape, tensor }));
  return serialize(entries, { format: "pt", ...metadata }, ({ tensor }) => bytesOf(tensor));
});

/** The dtype that a stored tensor gets. It throws if the tensor cannot be had. */
function dtypeFor({ name, dtype: stored }: Entry, choice: LoadOptions["dtype"]): DType {
  let dtype = (stored === "float64" ? "float32" : stored) as DType;
  if (!Object.hasOwn(DTYPES, dtype))
    throw new TypeError(`${name} is stored as ${stored}, which anygpu does not have in JavaScript. Leave it out with { keys }.`);
  if (FLOATS.includes(dtype)) {
    dtype = (typeof choice === "function" ? choice(name) : choice) ?? dtype;
    if (!FLOATS.includes(dtype)) throw new TypeError(`The dtype of ${name} must be one of ${FLOATS.join(", ")}, not ${dtype}.`);
  }
  return dtype;
}

/** The shapes of the tensors that hold `entry`. It throws if the device has no room for them. */
function partsOf({ name, dtype, shape }: Entry, maySplit: boolean): Shape[] {
  const bytes = sizeOf({ dtype, shape: checkedShape(shape) }), limit = largestBinding(core().gpu.device), [rows, ...row] = shape;
  if (bytes <= limit) return [shape];
  // Four rows are whole words, whatever the dtype.
  const most = 4 * Math.floor(limit / (4 * sizeOf({ dtype, shape: row })));
  if (maySplit && most > 0) return range(Math.ceil(rows / most)).map((i) => [Math.min(most, rows - i * most), ...row]);
  const ways = [dtype === "float32" && bytes / 2 <= limit && '{ dtype: "float16" }', most > 0 && "{ split: true }"].filter(Boolean);
  const advice = ways.length > 0 ? ` Load it with ${ways.join(" or ")}.` : "";
  throw new RangeError(`${name} takes ${bytes} bytes as ${dtype}, and this device allows a tensor ${limit}.${advice}`);
}

/** Casts the pieces of a stored tensor, and shares them out among its parts. */
function sinkInto(parts: Tensor[], stored: Entry): Sink {
  const { gpu, memories } = core(), targets = parts.map((x) => memories.get(x.storage.block)!), { dtype } = parts[0];
  let written = 0;
  return (piece) => {
    let bytes = dtype === stored.dtype ? piece : cast(piece, stored.dtype as Float, dtype as Float);
    while (bytes.length > 0) {
      const taken = bytes.subarray(0, targets[0].bytes - written);
      gpu.write(targets[0], taken, written);
      bytes = bytes.subarray(taken.length);
      if ((written += taken.length) === targets[0].bytes) targets.shift(), (written = 0);
    }
  };
}

/** It checks the whole header before it makes any tensor. */
function decoderInto(tensors: Map<string, Tensor[]>, metadata: Record<string, string>, options: LoadOptions): Decoder {
  const { keys = () => true, dtype: choice, split = false, onProgress } = options;
  return new Decoder((entries, stored) => {
    Object.assign(metadata, stored);
    const missing = typeof keys === "function" ? [] : keys.filter((key) => !entries.some(({ name }) => name === key));
    if (missing.length > 0) throw new RangeError(`The file has no ${missing.join(", ")}.`);
    const isWanted = typeof keys === "function" ? keys : (name: string) => keys.includes(name);
    const plans = entries.map((entry) => {
      const verdict: unknown = isWanted(entry.name);
      if (verdict instanceof Promise) throw new TypeError("The function in keys cannot await.");
      const dtype = Boolean(verdict) && dtypeFor(entry, choice);
      return dtype && { dtype, shapes: partsOf({ ...entry, dtype }, split) };
    });
    return plans.map((plan, i) => {
      if (!plan) return undefined;
      const parts = plan.shapes.map((shape) => Tensor.empty(shape, plan.dtype));
      tensors.set(entries[i].name, parts);
      return sinkInto(parts, entries[i]);
    });
  }, onProgress);
}

function read(file: Source | Promise<Source>, options: LoadOptions): object {
  const { gpu, memories } = core(), tensors = new Map<string, Tensor[]>(), metadata = {};
  const decoder = decoderInto(tensors, metadata, options), bytes = bytesIn(file);
  const made = () => [...tensors.values()].flat();
  const state = () => nested(new Map([...tensors].map(([name, parts]) => [name, parts.length > 1 ? parts : parts[0]])), metadata) as object;
  function giveUp(error: unknown): never {
    for (const x of made()) x.dispose();
    gpu.buffers.trim();
    throw error;
  }
  async function arriving(): Promise<object> {
    await stream(file, gpu.device, (chunk) => decoder.push(chunk));
    decoder.finish();
    await whenMade([...made().map((x) => gpu.buffers.slotOf(memories.get(x.storage.block)!)), gpu]);
    return state();
  }
  if (!bytes) return arriving().catch(giveUp);
  try {
    decoder.push(bytes);
    decoder.finish();
    return state();
  } catch (error) {
    giveUp(error);
  }
}

export interface Load {
  /** The tensors of a safetensors file that is in memory, or the checkpoint that `save` was given. */
  <State = StateDict>(file: ArrayBufferLike | ArrayBufferView, options?: LoadOptions): NoInfer<State>;
  /** The same, from a file that goes to the GPU piece by piece as it arrives. In Node, text may be a path. */
  <State = StateDict>(file: Blob | Response | URL | string | Promise<Source>, options?: LoadOptions): Promise<NoInfer<State>>;
}

/** Opens a safetensors file. */
export const load = declared("load", `(file: ${SOURCE} | Promise, *, keys: string[] | Function = null,
    dtype: 'float16' | 'bfloat16' | 'float32' | Function = null, split: boolean = false, onProgress: OnProgress = null) => State`)(
  ({ file, keys, ...options }) => read(file, { keys: keys ?? undefined, ...options } as LoadOptions)) as Load;
