import { COPY_SRC, STORAGE } from "../../buffers.js";
import { core } from "./device.js";
import { ARRAYS, DTYPES, checkFits, checkedDType, dtypeOfNumber, isFloating } from "./dtypes.js";
import type { DType, Values } from "./dtypes.js";
import { operator, overloaded } from "./operator.js";
import { check, checkedShape, countOf, inferShape } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { defineType } from "./signature.js";
import type { Nested } from "./signature_types.js";
import { Tensor } from "./tensor.js";

declare module "./signature_types.js" {
  interface Types {
    GPUBuffer: GPUBuffer;
  }
}
defineType("GPUBuffer", (x) => x instanceof Object && "mapAsync" in x);

/** @internal What every function that makes a tensor takes by name. */
export const OPTIONS = "*, dtype: DType = null, requires_grad: boolean = false";

/** @internal */
export interface Options {
  dtype?: DType | null;
  requires_grad?: boolean;
}

/** @internal */
export function made(shape: Shape, options: Options, fill: (out: Tensor) => void, dtype: DType = "float32"): Tensor {
  const out = Tensor.empty(checkedShape(shape), checkedDType(options.dtype ?? dtype));
  fill(out);
  out.requires_grad = options.requires_grad ?? false;
  return out;
}

/** @internal */
export function fromBytes(bytes: Uint8Array, shape: Shape, dtype: DType): Tensor {
  return made(shape, { dtype }, (out) => core().gpu.write(core().memories.get(out.storage.block)!, bytes));
}

const isList = (data: unknown): data is ArrayLike<Nested> => Array.isArray(data) || ArrayBuffer.isView(data);

function flatten(data: Nested, shape: Shape, into: (number | boolean | bigint)[], depth = 0): void {
  if (depth === shape.length && ["number", "boolean", "bigint"].includes(typeof data)) return void into.push(data as number);
  if (data instanceof Tensor) throw new TypeError("The data must be numbers, not tensors. Join those with stack or cat.");
  if (!isList(data) || data.length !== shape[depth])
    throw new TypeError(`The data must be numbers in arrays of equal lengths, as its start is: [${shape}].`);
  for (let i = 0; i < data.length; ++i) flatten(data[i], shape, into, depth + 1);
}

function dtypeOfArray(data: Nested): DType | undefined {
  if (data instanceof Uint8ClampedArray) return "uint8";
  return (["uint8", "int8", "int16", "int32", "int64", "float32"] as const).find((name) => data instanceof ARRAYS[name]);
}

function dtypeOfItems(items: (number | boolean | bigint)[]): DType {
  if (items.length === 0 || items.some((x) => typeof x === "number")) return "float32";
  return items.some((x) => typeof x === "bigint") ? "int64" : "bool";
}

/** From a number, nested arrays or a typed array. Plain numbers become float32 unless `dtype` says otherwise. */
export const tensor = operator("tensor", `(data: Nested, ${OPTIONS}, shape: int[] = null) => Tensor`)(({ data, ...options }) => {
  const own = dtypeOfArray(data), shape: number[] = [], flat: (number | boolean | bigint)[] = [];
  for (let part = data; isList(part); part = part[0]) shape.push(part.length);
  if (!own) flatten(data, shape, flat);
  const natural = own ?? (data instanceof Uint32Array ? "int64" : dtypeOfItems(flat));
  const dtype = options.dtype ?? natural, sent = own ?? (isFloating(dtype) ? "float32" : dtype);
  if (!isFloating(dtype)) for (const x of flat) checkFits(x, dtype);
  let values = data as Values;
  if (!own && sent === "int64") values = BigInt64Array.from(flat, (x) => BigInt(typeof x === "number" ? Math.trunc(x) : x));
  else if (!own) values = new (ARRAYS[sent] as Float32ArrayConstructor)(flat.map((x) => Number(sent === "bool" ? Number(x) !== 0 : x)));
  const bytes = new Uint8Array(values.buffer, values.byteOffset, values.byteLength);
  const plain = fromBytes(bytes, options.shape ? inferShape(options.shape, countOf(shape)) : shape, sent);
  return plain.to(dtype).requires_grad_(options.requires_grad);
});

/** Shares the buffer, which stays the caller's. Await `synchronize()` before using it elsewhere again. */
export const from_gpu_buffer = operator("from_gpu_buffer", `(buffer: GPUBuffer, shape: int[], ${OPTIONS}) => Tensor`)(
  ({ buffer, shape, ...options }) =>
    made(shape, options, (out) => {
      const needed = Math.ceil((out.numel() * DTYPES[out.dtype].bytes) / 4) * 4;
      check(buffer.usage & STORAGE && buffer.usage & COPY_SRC && buffer.size >= Math.max(needed, 4) && buffer.size % 4 === 0, () =>
        `The buffer needs the usages STORAGE and COPY_SRC, and at least ${needed} bytes in whole words.`);
      if (needed > 0) core().gpu.buffers.borrow(core().memories.get(out.storage.block)!, buffer);
    }));

const filled = (shape: Shape, value: number | boolean, options: Options, dtype?: DType): Tensor =>
  made(shape, options, (out) => {
    checkFits(value, out.dtype);
    core().call("copy", out, { value: Number(value), dtype: out.dtype });
  }, dtype);

const constant = (name: string, value: number) =>
  operator(name, `(...size: int[], ${OPTIONS}) => Tensor`)((given) => filled(given.size, value, given));
const constantLike = (name: string, value: number) =>
  operator(name, `(input: Tensor, ${OPTIONS}) => Tensor`)((given) => filled(given.input.shape, value, given, given.input.dtype));
const newConstant = (name: string, value: number) =>
  operator(name, `(input: Tensor, ...size: int[], ${OPTIONS}) => Tensor`)((given) => filled(given.size, value, given, given.input.dtype));

export const zeros = constant("zeros", 0), zeros_like = constantLike("zeros_like", 0), new_zeros = newConstant("new_zeros", 0);
export const ones = constant("ones", 1), ones_like = constantLike("ones_like", 1), new_ones = newConstant("new_ones", 1);
// Zeros, since a buffer that is used again would show another tensor's elements.
export const empty = constant("empty", 0), empty_like = constantLike("empty_like", 0), new_empty = newConstant("new_empty", 0);

/** A number gives float32 unless `dtype` says otherwise. */
export const full = operator("full", `(size: int[], fill_value: Scalar, ${OPTIONS}) => Tensor`)(({ size, fill_value, ...options }) =>
  filled(size, fill_value, options, typeof fill_value === "boolean" ? "bool" : "float32"));
export const full_like = operator("full_like", `(input: Tensor, fill_value: Scalar, ${OPTIONS}) => Tensor`)(
  ({ input, fill_value, ...options }) => filled(input.shape, fill_value, options, input.dtype));
export const new_full = operator("new_full", `(input: Tensor, size: int[], fill_value: Scalar, ${OPTIONS}) => Tensor`)(
  ({ input, size, fill_value, ...options }) => filled(size, fill_value, options, input.dtype));

export const eye = operator("eye", `(n: int, m: int = null, ${OPTIONS}) => Tensor`)(({ n, m, ...options }) =>
  made([n, m ?? n], options, (out) => core().call("eye", out)));

function counted(start: number, end: number, step: number, options: Options): Tensor {
  check(Number.isFinite((end - start) / step) && (end - start) / step >= 0, () => `No steps of ${step} lead from ${start} to ${end}.`);
  const dtype = [start, end, step].every((x) => dtypeOfNumber(x) === "int64") ? "int64" : "float32";
  const count = (out: Tensor) => core().call("arange", out, { value: start, dtype }, { value: step, dtype });
  return made([Math.ceil((end - start) / step)], options, count, dtype);
}

/** Whole numbers give int64. */
export const arange = overloaded(
  operator("arange", `(end: number, ${OPTIONS}) => Tensor`)(({ end, ...options }) => counted(0, end, 1, options)),
  operator("arange", `(start: number, end: number, step: number = 1, ${OPTIONS}) => Tensor`)(({ start, end, step, ...options }) =>
    counted(start, end, step, options)),
);

export const linspace = operator("linspace", `(start: number, end: number, steps: int, ${OPTIONS}) => Tensor`)(
  ({ start, end, steps, ...options }) => {
    if (steps === 1) return filled([1], start, options);
    const numbers = [start, end, (end - start) / (steps - 1)].map((value) => ({ value, dtype: "float32" as const }));
    return made([steps], options, (out) => core().call("linspace", out, ...numbers));
  });
