// The only operations that wait.
import { COPY_DST, COPY_SRC, STORAGE } from "../../buffers.js";
import { no_grad } from "./autograd.js";
import { core } from "./device.js";
import { ARRAYS, DTYPES, isFloating } from "./dtypes.js";
import type { DType, Values } from "./dtypes.js";
import { scope } from "./scope.js";
import { check, countOf } from "./shapes.js";
import type { Shape } from "./shapes.js";
import type { Tensor } from "./tensor.js";

export type List = number | boolean | List[];

/** Queues `copy` of the elements in row-major order, so the tensor may be freed before that is done. */
function withDense<Result>(x: Tensor, dtype: DType, copy: (block: number, bytes: number) => Promise<Result>): Promise<Result> {
  const dense = no_grad(() => scope(() => (x.offset === 0 ? x.contiguous() : x.clone()).to(dtype)));
  try {
    return copy(dense.storage.block, x.numel() * DTYPES[dtype].bytes);
  } finally {
    dense.dispose();
  }
}

/** @internal */
export const bytesOf = async (x: Tensor, dtype = x.dtype): Promise<ArrayBuffer> =>
  withDense(x, dtype, (block, bytes) => core().read(block, bytes));

/** The elements in row-major order. 16-bit floats come as float32. */
export async function data(x: Tensor): Promise<Values> {
  return new ARRAYS[x.dtype](await bytesOf(x, isFloating(x.dtype) ? "float32" : x.dtype));
}

export async function tolist(x: Tensor): Promise<List> {
  const values = await data(x), convert = x.dtype === "bool" ? Boolean : Number;
  const nested = (first: number, [size, ...inner]: Shape): List => {
    if (size === undefined) return convert(values[first]);
    return Array.from({ length: size }, (_, i) => nested(first + i * countOf(inner), inner));
  };
  return nested(0, x.shape);
}

export async function item(x: Tensor): Promise<number> {
  check(x.numel() === 1, () => `item() needs one element, not the shape [${x.shape}].`);
  return Number((await data(x))[0]);
}

/** A copy of the elements in row-major order, for the caller to destroy. `usage` adds to STORAGE and COPY_SRC. */
export async function to_gpu_buffer(x: Tensor, usage = 0): Promise<GPUBuffer> {
  const { gpu } = core();
  return withDense(x, x.dtype, async (block, bytes) => {
    const buffer = gpu.device.createBuffer({ size: Math.ceil(bytes / 4) * 4, usage: usage | STORAGE | COPY_SRC | COPY_DST });
    await gpu.copyOut(core().memoryOf(block), bytes, buffer);
    return buffer;
  });
}
