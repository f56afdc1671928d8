// Other layouts of the same elements, and casts.
import { derived } from "./autograd.js";
import { core } from "./device.js";
import type { DType } from "./dtypes.js";
import { declared, operator, overloaded } from "./operator.js";
import {
  broadcast, check, checkedShape, countOf, equal, inferShape, listedDims, range, replaced, viewStrides, wrapDim, wrapDims,
} from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Tensor } from "./tensor.js";

const viewOf = (x: Tensor, shape: Shape, strides: Shape, offset: number, inverse: (grad: Tensor) => Tensor): Tensor =>
  derived(x.laidOut(shape, strides, offset), [x, [], inverse]);

/** The gradient of a view that shows only some elements. */
const amongZeros = (whole: Shape, part: (all: Tensor) => Tensor) => (grad: Tensor): Tensor => {
  const padded = grad.new_zeros(whole);
  part(padded).copy_(grad);
  return padded;
};

const same = (grad: Tensor): Tensor => grad;

function copied(x: Tensor, dtype: DType): Tensor {
  const out = Tensor.empty(x.shape, dtype);
  core().call("copy", out, x);
  return derived(out, [x, [], same]);
}

// Where PyTorch returns the tensor itself, these give a view of all of it, which can be freed apart.
const whole = (x: Tensor): Tensor => Object.assign(viewOf(x, x.shape, x.strides, x.offset, same), { original: x });
const cast = (x: Tensor, dtype: DType, copies = false): Tensor => (dtype === x.dtype && !copies ? whole(x) : copied(x, dtype));
const casting = (name: string, dtype: DType) => declared(name, "(input: Tensor) => Tensor")(({ input }) => cast(input, dtype));

export const positive = declared("positive", "(input: Tensor) => Tensor")(({ input }) => whole(input));
export const clone = declared("clone", "(input: Tensor) => Tensor")(({ input }) => copied(input, input.dtype));
export const contiguous = declared("contiguous", "(input: Tensor) => Tensor")(({ input }) => cast(input, input.dtype, !input.is_contiguous()));
export const to = overloaded(
  declared("to", "(input: Tensor, dtype: DType, non_blocking = false, copy: boolean = false) => Tensor")(({ input, dtype, copy }) =>
    cast(input, dtype, copy)),
  declared("to", "(input: Tensor, other: Tensor, non_blocking = false, copy: boolean = false) => Tensor")(({ input, other, copy }) =>
    cast(input, other.dtype, copy)),
);
export const type_as = declared("type_as", "(input: Tensor, other: Tensor) => Tensor")(({ input, other }) => cast(input, other.dtype));
export const float = casting("float", "float32"), half = casting("half", "float16"), bfloat16 = casting("bfloat16", "bfloat16");
export const long = casting("long", "int64"), int = casting("int", "int32"), short = casting("short", "int16");
export const byte = casting("byte", "uint8"), bool = casting("bool", "bool");

export const view = declared("view", "(input: Tensor, ...size: int[]) => Tensor")(({ input, size }) => {
  const shape = inferShape(size, countOf(input.shape)), strides = viewStrides(input.shape, input.strides, shape), before = input.shape;
  check(strides, () => `This tensor's layout has no view of the shape [${shape}]; use reshape.`);
  return viewOf(input, shape, strides, input.offset, (grad) => reshape(grad, before));
});

export const reshape = operator("reshape", "(input: Tensor, ...shape: int[]) => Tensor")(({ input, shape }) => {
  const sizes = inferShape(shape, countOf(input.shape));
  return view(viewStrides(input.shape, input.strides, sizes) ? input : clone(input), sizes);
});

export const flatten = declared("flatten", "(input: Tensor, start_dim: int = 0, end_dim: int = -1) => Tensor")(
  ({ input, start_dim, end_dim }) => {
    const { shape } = input, [first, last] = [start_dim, end_dim].map((dim) => wrapDim(dim, input.ndim || 1));
    check(first <= last, () => `Dimension ${start_dim} comes after ${end_dim}.`);
    return reshape(input, [...shape.slice(0, first), countOf(shape.slice(first, last + 1)), ...shape.slice(last + 1)]);
  });

export const unflatten = declared("unflatten", "(input: Tensor, dim: int, sizes: int[]) => Tensor")(({ input, dim, sizes }) =>
  view(input, replaced(input.shape, wrapDim(dim, input.ndim), ...inferShape(sizes, input.size(dim)))));

const squeezed = (x: Tensor, axes: number[]): Tensor => view(x, x.shape.filter((size, axis) => size !== 1 || !axes.includes(axis)));
export const squeeze = overloaded(
  declared("squeeze", "(input: Tensor, dim: Ints = null) => Tensor")(({ input, dim }) => squeezed(input, listedDims(dim, input.ndim))),
  declared("squeeze", "(input: Tensor, ...dim: int[]) => Tensor")(({ input, dim }) => squeezed(input, listedDims(dim, input.ndim))),
);

export const unsqueeze = declared("unsqueeze", "(input: Tensor, dim: int) => Tensor")(({ input, dim }) =>
  view(input, input.shape.toSpliced(wrapDim(dim, input.ndim + 1), 0, 1)));

export const permute = declared("permute", "(input: Tensor, ...dims: int[]) => Tensor")(({ input, dims }) => {
  check(dims.length === input.ndim, () => `[${dims}] is no order of ${input.ndim} dimensions.`);
  const order = wrapDims(dims, input.ndim), pick = (list: Shape) => order.map((axis) => list[axis]);
  return viewOf(input, pick(input.shape), pick(input.strides), input.offset, (grad) =>
    permute(grad, order.map((_, axis) => order.indexOf(axis))));
});

export const transpose = declared("transpose", "(input: Tensor, dim0: int, dim1: int) => Tensor")(({ input, dim0, dim1 }) => {
  const a = wrapDim(dim0, input.ndim || 1), b = wrapDim(dim1, input.ndim || 1);
  return permute(input, range(input.ndim).map((axis) => (axis === a ? b : axis === b ? a : axis)));
});

export const movedim = declared("movedim", "(input: Tensor, source: Ints, destination: Ints) => Tensor")(({ input, source, destination }) => {
  const from = listedDims(source, input.ndim), places = listedDims(destination, input.ndim);
  check(from.length === places.length, () => `The dimensions [${source}] cannot move to [${destination}].`);
  const others = range(input.ndim).filter((axis) => !from.includes(axis));
  return permute(input, range(input.ndim).map((place) => from[places.indexOf(place)] ?? others.shift()));
});

export const t = declared("t", "(input: Tensor) => Tensor")(({ input }) => {
  check(input.ndim <= 2, () => `t() takes up to 2 dimensions, not ${input.ndim}; use transpose.`);
  return permute(input, range(input.ndim).reverse());
});

export const expand = declared("expand", "(input: Tensor, ...size: int[]) => Tensor")(({ input: x, size: sizes }) => {
  const extra = sizes.length - x.ndim, shape = checkedShape(sizes.map((size, axis) => (size === -1 ? x.shape[axis - extra] : size)));
  check(equal(broadcast(shape, x.shape), shape), () => `The shape [${x.shape}] does not expand to [${shape}].`);
  return viewOf(x, shape, shape.map((size, axis) => (x.shape[axis - extra] === size ? x.strides[axis - extra] : 0)), x.offset, same);
});

export const broadcast_to = declared("broadcast_to", "(input: Tensor, size: int[]) => Tensor")(({ input, size }) => expand(input, size));

const shapedAs = (name: string, shaped: (x: Tensor, shape: Shape) => Tensor) =>
  declared(name, "(input: Tensor, other: Tensor) => Tensor")(({ input, other }) => shaped(input, other.shape));
export const view_as = shapedAs("view_as", view), reshape_as = shapedAs("reshape_as", reshape), expand_as = shapedAs("expand_as", expand);

/** As `x[start:end:step]` is in Python, along one dimension. */
export const slice = declared("slice", "(input: Tensor, dim: int = 0, start: int = null, end: int = null, step: int = 1) => Tensor")(
  ({ input: x, dim, start, end, step }) => {
    const axis = wrapDim(dim, x.ndim), size = x.shape[axis];
    check(step > 0, () => `${start ?? ""}:${end ?? ""}:${step} is no slice, since its step must be positive.`);
    const clamped = (place: number) => Math.min(Math.max(place < 0 ? place + size : place, 0), size);
    const first = clamped(start ?? 0), count = Math.max(Math.ceil((clamped(end ?? size) - first) / step), 0);
    const strides = replaced(x.strides, axis, x.strides[axis] * step), inverse = amongZeros(x.shape, (all) => slice(all, axis, start, end, step));
    return viewOf(x, replaced(x.shape, axis, count), strides, x.offset + first * x.strides[axis], inverse);
  });

export const narrow = declared("narrow", "(input: Tensor, dim: int, start: int, length: int) => Tensor")(({ input, dim, start, length }) => {
  const size = input.size(dim), first = start < 0 ? start + size : start;
  check(first >= 0 && length >= 0 && first + length <= size, () =>
    `${length} from index ${start} is out of bounds for dimension ${dim} with size ${size}.`);
  return slice(input, dim, first, first + length);
});

export const select = operator("select", "(input: Tensor, dim: int, index: int) => Tensor")(({ input, dim, index }) => {
  const size = input.size(dim);
  check(index >= -size && index < size, () => `Index ${index} is out of bounds for dimension ${dim} with size ${size}.`);
  return squeeze(narrow(input, dim, index, 1), dim);
});

export const diagonal = declared("diagonal", "(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) => Tensor")(
  ({ input: x, offset, dim1, dim2 }) => {
    const [rows, columns] = wrapDims([dim1, dim2], x.ndim), down = Math.max(-offset, 0), across = Math.max(offset, 0);
    check(x.ndim >= 2, () => `A diagonal needs a matrix, not the shape [${x.shape}].`);
    const length = Math.max(Math.min(x.shape[rows] - down, x.shape[columns] - across), 0);
    const others = (list: Shape) => list.filter((_, axis) => axis !== rows && axis !== columns);
    const first = x.offset + (length && down * x.strides[rows] + across * x.strides[columns]);
    const inverse = amongZeros(x.shape, (all) => diagonal(all, offset, rows, columns));
    return viewOf(x, [...others(x.shape), length], [...others(x.strides), x.strides[rows] + x.strides[columns]], first, inverse);
  });

export const split = declared("split", "(tensor: Tensor, split_size_or_sections: Ints, dim: int = 0) => Tensor[]")(
  ({ tensor, split_size_or_sections: sizes, dim }) => {
    const total = tensor.size(dim);
    check(typeof sizes === "number" ? sizes > 0 : sizes.reduce((a, b) => a + b, 0) === total, () => `${total} does not split by ${sizes}.`);
    const parts = typeof sizes === "number" ? range(Math.ceil(total / sizes) || 1).map((i) => Math.min(sizes, total - i * sizes)) : sizes;
    let end = 0;
    return parts.map((size) => narrow(tensor, dim, (end += size) - size, size));
  });

export const chunk = declared("chunk", "(input: Tensor, chunks: int, dim: int = 0) => Tensor[]")(({ input, chunks, dim }) => {
  check(chunks > 0, () => `There must be at least one chunk, not ${chunks}.`);
  return split(input, Math.ceil(input.size(dim) / chunks) || range(chunks).fill(0), dim);
});

// Each part's gradient is as large as what it was cut from, so a long tensor is halved first.
export const unbind = operator("unbind", "(input: Tensor, dim: int = 0) => Tensor[]")(({ input, dim }) =>
  input.size(dim) > 4 ? chunk(input, 2, dim).flatMap((half) => unbind(half, dim)) : range(input.size(dim)).map((i) => select(input, dim, i)));
