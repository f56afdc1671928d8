import { COPY_SRC, STORAGE } from "../../buffers.js";
import { core } from "./device.js";
import { ARRAYS, DTYPES, checkedDType, dtypeOfNumber, isFloating } from "./dtypes.js";
import type { DType, Values } from "./dtypes.js";
import { scoped } from "./scope.js";
import { check, checkedShape, countOf, inferShape } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Tensor } from "./tensor.js";

export interface Options {
  dtype?: DType;
  requires_grad?: boolean;
}

export type Nested = number | boolean | bigint | ArrayLike<Nested>;

/** @internal */
export function made(shape: Shape, options: Options, fill: (out: Tensor) => void, dtype: DType = "float32"): Tensor {
  const out = Tensor.empty(checkedShape(shape), checkedDType(options.dtype ?? dtype));
  fill(out);
  return out.requires_grad_(options.requires_grad ?? false);
}

/** @internal */
export function fromBytes(bytes: Uint8Array, shape: Shape, dtype: DType): Tensor {
  return made(shape, { dtype }, (out) => core().gpu.write(core().memories.get(out.storage.block)!, bytes));
}

const isList = (data: unknown): data is ArrayLike<Nested> => Array.isArray(data) || ArrayBuffer.isView(data);

function flatten(data: Nested, shape: Shape, into: (number | boolean | bigint)[], depth = 0): void {
  if (depth === shape.length && ["number", "boolean", "bigint"].includes(typeof data)) return void into.push(data as number);
  if (!isList(data) || data.length !== shape[depth])
    throw new TypeError(`The data must be numbers in arrays of equal lengths, as its start is: [${shape}].`);
  for (let i = 0; i < data.length; ++i) flatten(data[i], shape, into, depth + 1);
}

/** From a number, nested arrays or a typed array. Plain numbers become float32 unless `dtype` says otherwise. */
export const tensor = scoped((data: Nested, options: Options & { shape?: Shape } = {}): Tensor => {
  const own = (["uint8", "int8", "int16", "int32", "int64", "float32"] as const).find((name) => data instanceof ARRAYS[name]);
  const shape: number[] = [], flat: (number | boolean | bigint)[] = [];
  for (let part = data; isList(part); part = part[0]) shape.push(part.length);
  if (!own) flatten(data, shape, flat);
  const natural = own ?? (typeof flat[0] === "boolean" ? "bool" : typeof flat[0] === "bigint" ? "int64" : "float32");
  const dtype = checkedDType(options.dtype ?? natural), sent = own ?? (isFloating(dtype) ? "float32" : dtype);
  let values = data as Values;
  if (!own && sent === "int64") values = BigInt64Array.from(flat, (x) => BigInt(typeof x === "number" ? Math.trunc(x) : x));
  else if (!own) values = new (ARRAYS[sent] as Float32ArrayConstructor)(flat.map((x) => Number(sent === "bool" ? Number(x) !== 0 : x)));
  const bytes = new Uint8Array(values.buffer, values.byteOffset, values.byteLength);
  const plain = fromBytes(bytes, options.shape ? inferShape(options.shape, countOf(shape)) : shape, sent);
  return (sent === dtype ? plain : plain.to(dtype)).requires_grad_(options.requires_grad ?? false);
});

/** Shares the buffer, which stays the caller's. Await `synchronize()` before using it elsewhere again. */
export function from_gpu_buffer(buffer: GPUBuffer, shape: Shape, options: Options = {}): Tensor {
  return made(shape, options, (out) => {
    const needed = Math.ceil((out.numel() * DTYPES[out.dtype].bytes) / 4) * 4;
    check(buffer.usage & STORAGE && buffer.usage & COPY_SRC && buffer.size >= Math.max(needed, 4) && buffer.size % 4 === 0, () =>
      `The buffer needs the usages STORAGE and COPY_SRC, and at least ${needed} bytes in whole words.`);
    if (needed > 0) core().gpu.buffers.borrow(core().memories.get(out.storage.block)!, buffer);
  });
}

export function full(shape: Shape, value: number | boolean, options: Options = {}): Tensor {
  const fill = (out: Tensor) => core().call("copy", out, { value: Number(value), dtype: out.dtype });
  return made(shape, options, fill, typeof value === "boolean" ? "bool" : "float32");
}

export const zeros = (shape: Shape, options: Options = {}): Tensor => full(shape, 0, options);
export const ones = (shape: Shape, options: Options = {}): Tensor => full(shape, 1, options);
export const full_like = (x: Tensor, value: number | boolean, options: Options = {}): Tensor =>
  full(x.shape, value, { dtype: x.dtype, ...options });
export const zeros_like = (x: Tensor, options: Options = {}): Tensor => full_like(x, 0, options);
export const ones_like = (x: Tensor, options: Options = {}): Tensor => full_like(x, 1, options);
export const eye = (size: number, options: Options = {}): Tensor => made([size, size], options, (out) => core().call("eye", out));

/** `arange(end)`, `arange(start, end)` or `arange(start, end, step)`, and then the options. Whole numbers give int64. */
export function arange(...given: (number | Options)[]): Tensor {
  const bounds = given.filter((x) => typeof x === "number"), options = given.find((x) => typeof x === "object") ?? {};
  const [start, end, step = 1] = bounds.length === 1 ? [0, ...bounds] : bounds;
  check(Number.isFinite((end - start) / step) && (end - start) / step >= 0, () => `No steps of ${step} lead from ${start} to ${end}.`);
  const dtype = bounds.every((x) => dtypeOfNumber(x) === "int64") ? "int64" : "float32";
  const count = (out: Tensor) => core().call("arange", out, { value: start, dtype }, { value: step, dtype });
  return made([Math.ceil((end - start) / step)], options, count, dtype);
}

export function linspace(start: number, end: number, steps: number, options: Options = {}): Tensor {
  if (steps === 1) return full([1], start, options);
  const numbers = [start, end, (end - start) / (steps - 1)].map((value) => ({ value, dtype: "float32" as const }));
  return made([steps], options, (out) => core().call("linspace", out, ...numbers));
}
