import { derived } from "./autograd.js";
import { core } from "./device.js";
import { checkedDType } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { zeros } from "./factories.js";
import { scoped } from "./scope.js";
import { broadcast, check, checkedShape, countOf, equal, inferShape, range, replaced, viewStrides, wrapDim, wrapDims } from "./shapes.js";
import type { Dims, Shape } from "./shapes.js";
import { Tensor } from "./tensor.js";

/** Sizes, one by one or as an array. */
type Sizes = (number | Shape)[];

function viewOf(x: Tensor, shape: Shape, strides: Shape, offset: number, inverse: (grad: Tensor) => Tensor): Tensor {
  x.storage.hasViews = true;
  return derived(x.laidOut(shape, strides, offset), [x, [], inverse]);
}

const same = (grad: Tensor): Tensor => grad;

function copied(x: Tensor, dtype: DType): Tensor {
  const out = Tensor.empty(x.shape, dtype);
  core().call("copy", out, x);
  return derived(out, [x, [], same]);
}

// Where PyTorch returns the tensor itself, these give a view of all of it, which can be freed apart.
export const positive = (x: Tensor): Tensor => viewOf(x, x.shape, x.strides, x.offset, same);
export const clone = (x: Tensor): Tensor => copied(x, x.dtype);
export const contiguous = (x: Tensor): Tensor => (x.is_contiguous() ? positive(x) : clone(x));
export const to = (x: Tensor, dtype: DType): Tensor => (dtype === x.dtype ? positive(x) : copied(x, checkedDType(dtype)));
export const float = (x: Tensor): Tensor => to(x, "float32");
export const half = (x: Tensor): Tensor => to(x, "float16");
export const bfloat16 = (x: Tensor): Tensor => to(x, "bfloat16");
export const int = (x: Tensor): Tensor => to(x, "int32");
export const long = (x: Tensor): Tensor => to(x, "int64");
export const bool = (x: Tensor): Tensor => to(x, "bool");

export function view(x: Tensor, ...sizes: Sizes): Tensor {
  const shape = inferShape(sizes.flat(), x.numel()), strides = viewStrides(x.shape, x.strides, shape), before = x.shape;
  check(strides, () => `This tensor's layout has no view of the shape [${shape}]; use reshape.`);
  return viewOf(x, shape, strides, x.offset, (grad) => reshape(grad, before));
}

export const reshape = scoped((x: Tensor, ...sizes: Sizes): Tensor => {
  const shape = inferShape(sizes.flat(), x.numel());
  return view(viewStrides(x.shape, x.strides, shape) ? x : clone(x), shape);
});

export function flatten(x: Tensor, start_dim = 0, end_dim = -1): Tensor {
  const [first, last] = [start_dim, end_dim].map((dim) => wrapDim(dim, x.ndim || 1));
  check(first <= last, () => `Dimension ${start_dim} comes after ${end_dim}.`);
  return reshape(x, [...x.shape.slice(0, first), countOf(x.shape.slice(first, last + 1)), ...x.shape.slice(last + 1)]);
}

export const unflatten = (x: Tensor, dim: number, sizes: Shape): Tensor =>
  view(x, replaced(x.shape, wrapDim(dim, x.ndim), ...inferShape(sizes, x.size(dim))));

export function squeeze(x: Tensor, dim?: Dims): Tensor {
  const axes = wrapDims(dim, x.ndim);
  return view(x, x.shape.filter((size, axis) => size !== 1 || !axes.includes(axis)));
}

export function unsqueeze(x: Tensor, dim: number): Tensor {
  const axis = wrapDim(dim, x.ndim + 1);
  return view(x, [...x.shape.slice(0, axis), 1, ...x.shape.slice(axis)]);
}

export function permute(x: Tensor, ...dims: Sizes): Tensor {
  check(dims.flat().length === x.ndim, () => `[${dims.flat()}] is no order of ${x.ndim} dimensions.`);
  const order = wrapDims(dims.flat(), x.ndim), pick = (list: Shape) => order.map((axis) => list[axis]);
  return viewOf(x, pick(x.shape), pick(x.strides), x.offset, (grad) => permute(grad, order.map((_, axis) => order.indexOf(axis))));
}

export function transpose(x: Tensor, dim0: number, dim1: number): Tensor {
  const a = wrapDim(dim0, x.ndim), b = wrapDim(dim1, x.ndim);
  return permute(x, range(x.ndim).map((axis) => (axis === a ? b : axis === b ? a : axis)));
}

export function t(x: Tensor): Tensor {
  check(x.ndim <= 2, () => `t() takes up to 2 dimensions, not ${x.ndim}; use transpose.`);
  return permute(x, range(x.ndim).reverse());
}

export function expand(x: Tensor, ...sizes: Sizes): Tensor {
  const extra = sizes.flat().length - x.ndim;
  const shape = checkedShape(sizes.flat().map((size, axis) => (size === -1 ? x.shape[axis - extra] : size)));
  check(equal(broadcast(shape, x.shape), shape), () => `The shape [${x.shape}] does not expand to [${shape}].`);
  return viewOf(x, shape, shape.map((size, axis) => (x.shape[axis - extra] === size ? x.strides[axis - extra] : 0)), x.offset, same);
}

export const repeat = scoped((x: Tensor, ...counts: Sizes): Tensor => {
  const times = checkedShape(counts.flat());
  check(times.length >= x.ndim, () => `repeat needs a count for each of ${x.ndim} dimensions.`);
  const sizes = times.map((_, axis) => x.shape[axis - times.length + x.ndim] ?? 1);
  const tiled = expand(view(x, sizes.flatMap((size) => [1, size])), sizes.flatMap((size, axis) => [times[axis], size]));
  return view(clone(tiled), sizes.map((size, axis) => size * times[axis]));
});

/** As `x[start:end:step]` is in Python, along one dimension. */
export function slice(x: Tensor, dim: number, start?: number | null, end?: number | null, step = 1): Tensor {
  const axis = wrapDim(dim, x.ndim), size = x.shape[axis], whole = x.shape;
  check([start ?? 0, end ?? 0, step].every(Number.isInteger) && step > 0, () => `${start}:${end}:${step} is no slice.`);
  const clamped = (place: number) => Math.min(Math.max(place < 0 ? place + size : place, 0), size);
  const first = clamped(start ?? 0), count = Math.max(Math.ceil((clamped(end ?? size) - first) / step), 0);
  const strides = replaced(x.strides, axis, x.strides[axis] * step);
  return viewOf(x, replaced(whole, axis, count), strides, x.offset + first * x.strides[axis], (grad) => {
    const padded = zeros(whole, { dtype: grad.dtype });
    slice(padded, axis, start, end, step).copy_(grad);
    return padded;
  });
}

export function narrow(x: Tensor, dim: number, start: number, length: number): Tensor {
  const size = x.size(dim), first = start < 0 ? start + size : start;
  check(first >= 0 && length >= 0 && first + length <= size, () =>
    `${length} from index ${start} is out of bounds for dimension ${dim} with size ${size}.`);
  return slice(x, dim, first, first + length);
}

export const select = scoped((x: Tensor, dim: number, index: number): Tensor => squeeze(narrow(x, dim, index, 1), dim));

export function split(x: Tensor, sizes: number | Shape, dim = 0): Tensor[] {
  const total = x.size(dim);
  check(typeof sizes === "number" ? sizes > 0 : sizes.reduce((a, b) => a + b, 0) === total, () => `${total} does not split by ${sizes}.`);
  const parts = typeof sizes === "number" ? range(Math.ceil(total / sizes) || 1).map((i) => Math.min(sizes, total - i * sizes)) : sizes;
  let end = 0;
  return parts.map((size) => narrow(x, dim, (end += size) - size, size));
}

export const chunk = (x: Tensor, count: number, dim = 0): Tensor[] => split(x, Math.ceil(x.size(dim) / count) || 1, dim);
export const unbind = (x: Tensor, dim = 0): Tensor[] => range(x.size(dim)).map((i) => select(x, dim, i));

export const flip = scoped((x: Tensor, dims: Dims): Tensor => {
  const axes = wrapDims(dims, x.ndim), out = Tensor.empty(x.shape, x.dtype);
  const last = axes.reduce((offset, axis) => offset + (x.shape[axis] - 1) * x.strides[axis], x.offset);
  core().call("copy", out, x.laidOut(x.shape, x.strides.map((stride, axis) => (axes.includes(axis) ? -stride : stride)), last));
  return derived(out, [x, [], (grad) => flip(grad, axes)]);
});
