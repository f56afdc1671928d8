// What can be told of a tensor without its elements.
import { DTYPES, isFloating } from "./dtypes.js";
import { declared, overloaded } from "./operator.js";
import { countOf, denseStrides, wrapDim } from "./shapes.js";

export const size = overloaded(
  declared("size", "(input: Tensor, dim: int) => int")(({ input, dim }) => input.shape[wrapDim(dim, input.ndim)]),
  declared("size", "(input: Tensor) => int[]")(({ input }) => [...input.shape]),
);
export const stride = overloaded(
  declared("stride", "(input: Tensor, dim: int) => int")(({ input, dim }) => input.strides[wrapDim(dim, input.ndim)]),
  declared("stride", "(input: Tensor) => int[]")(({ input }) => [...input.strides]),
);
export const dim = declared("dim", "(input: Tensor) => int")(({ input }) => input.ndim);
export const numel = declared("numel", "(input: Tensor) => int")(({ input }) => countOf(input.shape));
export const element_size = declared("element_size", "(input: Tensor) => int")(({ input }) => DTYPES[input.dtype].bytes);
export const is_floating_point = declared("is_floating_point", "(input: Tensor) => boolean")(({ input }) => isFloating(input.dtype));

export const is_contiguous = declared("is_contiguous", "(input: Tensor) => boolean")(({ input: { shape, strides } }) => {
  const dense = denseStrides(shape);
  return shape.every((length, axis) => length === 1 || strides[axis] === dense[axis]) || shape.includes(0);
});

export const detach = declared("detach", "(input: Tensor) => Tensor")(({ input }) => input.laidOut());
export const requires_grad_ = declared("requires_grad_", "(input: Tensor, requires_grad: boolean = true) => Tensor")(
  ({ input, requires_grad }) => Object.assign(input, { requires_grad }));
