// Methods that have no function of their name, or that take other parameters than it.
import type { Values } from "./dtypes.js";
import { declared } from "./operator.js";
import * as pointwise from "./pointwise.js";
import * as transfers from "./transfers.js";
import type { List } from "./transfers.js";
import * as views from "./views.js";

export { backward } from "./backward.js";
export { new_empty, new_full, new_ones, new_zeros } from "./factories.js";

declare module "./signature_types.js" {
  interface Types {
    Values: Values;
    List: List;
  }
}

export const where = declared("where", "(input: Tensor, condition: Tensor, other: Operand) => Tensor")((given) => pointwise.where(given));
export const split = declared("split", "(input: Tensor, split_size: Ints, dim: int = 0) => Tensor[]")(({ input, split_size, dim }) =>
  views.split(input, split_size, dim));
export const item = declared("item", "(input: Tensor) => Promise<number>")(({ input }) => transfers.item(input));
export const to_gpu_buffer = declared("to_gpu_buffer", "(input: Tensor, usage: int = 0) => Promise<GPUBuffer>")(({ input, usage }) =>
  transfers.to_gpu_buffer(input, usage));
export const data = declared("data", "(input: Tensor) => Promise<Values>")(({ input }) => transfers.data(input));
export const tolist = declared("tolist", "(input: Tensor) => Promise<List>")(({ input }) => transfers.tolist(input));
