// New tensors with the same elements in other places.
import { derived } from "./autograd.js";
import type { Rule } from "./autograd.js";
import { core } from "./device.js";
import { promote } from "./dtypes.js";
import { operator } from "./operator.js";
import { check, checkedShape, equal, listedDims, range, replaced, wrapDim } from "./shapes.js";
import { Tensor } from "./tensor.js";

export const cat = operator("cat", "(tensors: Tensor[], dim: int = 0) => Tensor")(({ tensors, dim }) => {
  check(tensors.length > 0, () => "There are no tensors to join.");
  // As in PyTorch, an empty vector joins any shape, so that a cache can start as one.
  const filled = tensors.filter((part) => !equal(part.shape, [0])), parts = filled.length > 0 ? filled : tensors;
  const axis = wrapDim(dim, parts[0].ndim), others = replaced(parts[0].shape, axis);
  let end = 0;
  const rules = parts.map((part): Rule => {
    check(part.ndim === parts[0].ndim && equal(replaced(part.shape, axis), others), () =>
      `The shapes [${parts[0].shape}] and [${part.shape}] cannot be joined along dimension ${dim}.`);
    const size = part.shape[axis], first = (end += size) - size;
    return [part, [], (g) => g.narrow(axis, first, size)];
  });
  const out = Tensor.empty(replaced(parts[0].shape, axis, end), tensors.map((part) => part.dtype).reduce(promote));
  // A call has room for only so many arguments.
  for (let first = 0, place = 0; first < parts.length && out.numel() > 0; first += 256) {
    const some = parts.slice(first, first + 256).filter((part) => part.numel() > 0);
    const size = some.reduce((total, part) => total + part.shape[axis], 0);
    const room = out.laidOut(replaced(out.shape, axis, size), out.strides, ((place += size) - size) * out.strides[axis]);
    if (size > 0) core().call("concatenate", room, some, axis);
  }
  return derived(out, ...rules);
});

export const stack = operator("stack", "(tensors: Tensor[], dim: int = 0) => Tensor")(({ tensors, dim }) => {
  for (const { shape } of tensors) check(equal(shape, tensors[0].shape), () => `The shapes [${tensors[0].shape}] and [${shape}] do not stack.`);
  return cat(tensors.map((part) => part.unsqueeze(dim)), dim);
});

export const repeat = operator("repeat", "(input: Tensor, ...repeats: int[]) => Tensor")(({ input, repeats }) => {
  check(checkedShape(repeats).length >= input.ndim, () => `repeat needs a count for each of ${input.ndim} dimensions.`);
  const sizes = repeats.map((_, axis) => input.shape[axis - repeats.length + input.ndim] ?? 1);
  const tiled = input.view(sizes.flatMap((size) => [1, size])).expand(sizes.flatMap((size, axis) => [repeats[axis], size]));
  return tiled.clone().view(sizes.map((size, axis) => size * repeats[axis]));
});

export const tile = operator("tile", "(input: Tensor, ...dims: int[]) => Tensor")(({ input, dims }) =>
  repeat(input, [...range(Math.max(input.ndim - dims.length, 0)).fill(1), ...dims]));

/** Every element is repeated equally often, since the result's shape must be known without waiting. */
export const repeat_interleave = operator("repeat_interleave", "(input: Tensor, repeats: int, dim: int = null) => Tensor")(
  ({ input, repeats, dim }) => {
    const x = dim === null ? input.flatten() : input, axis = wrapDim(dim ?? 0, x.ndim);
    return x.unsqueeze(axis + 1).expand(checkedShape(x.shape.toSpliced(axis + 1, 0, repeats))).clone().flatten(axis, axis + 1);
  });

export const flip = operator("flip", "(input: Tensor, ...dims: int[]) => Tensor")(({ input: x, dims }) => {
  const axes = listedDims(dims, x.ndim), out = Tensor.empty(x.shape, x.dtype);
  const last = axes.reduce((offset, axis) => offset + (x.shape[axis] - 1) * x.strides[axis], x.offset);
  core().call("copy", out, x.laidOut(x.shape, x.strides.map((stride, axis) => (axes.includes(axis) ? -stride : stride)), last));
  return derived(out, [x, [], (grad) => flip(grad, axes)]);
});

export const roll = operator("roll", "(input: Tensor, shifts: Ints, dims: Ints = null) => Tensor")(({ input, shifts, dims }) => {
  const steps = [shifts].flat(), axes = [dims ?? []].flat();
  if (axes.length === 0) return roll(input.flatten(), shifts, 0).view(input.shape);
  check(steps.length === axes.length, () => `The shifts [${steps}] need as many dimensions, not [${axes}].`);
  return axes.reduce((x, dim, i) => {
    const cut = -(steps[i] % (x.size(dim) || 1));
    return cat([x.slice(dim, cut), x.slice(dim, 0, cut)], dim);
  }, input);
});

function triangle(x: Tensor, diagonal: number, isUpper: boolean): Tensor {
  check(x.ndim >= 2, () => `A triangle needs a matrix, not the shape [${x.shape}].`);
  const out = Tensor.empty(x.shape, x.dtype);
  core().call("triangle", out, x, diagonal, isUpper);
  return derived(out, [x, [], (g) => triangle(g, diagonal, isUpper)]);
}

export const tril = operator("tril", "(input: Tensor, diagonal: int = 0) => Tensor")(({ input, diagonal }) => triangle(input, diagonal, false));
export const triu = operator("triu", "(input: Tensor, diagonal: int = 0) => Tensor")(({ input, diagonal }) => triangle(input, diagonal, true));

/** A matrix's diagonal, or the matrix that has a vector as its diagonal. */
export const diag = operator("diag", "(input: Tensor, diagonal: int = 0) => Tensor")(({ input, diagonal }) => {
  if (input.ndim === 2) return input.diagonal(diagonal).clone();
  check(input.ndim === 1, () => `diag takes a vector or a matrix, not the shape [${input.shape}].`);
  const size = input.numel() + Math.abs(diagonal), out = input.new_zeros(size, size);
  core().call("copy", out.diagonal(diagonal), input);
  return derived(out, [input, [], (g) => g.diagonal(diagonal)]);
});

export const meshgrid = operator("meshgrid", "(...tensors: Tensor[], *, indexing: 'ij' | 'xy' = null) => Tensor[]")(({ tensors, indexing }) => {
  for (const { shape } of tensors) check(shape.length <= 1, () => `meshgrid takes vectors, not the shape [${shape}].`);
  const shape = tensors.map((x) => x.numel()), swaps = indexing === "xy" && tensors.length > 1;
  const grids = tensors.map((x, i) => x.view(shape.map((size, axis) => (axis === i ? size : 1))).expand(shape));
  return swaps ? grids.map((grid) => grid.transpose(0, 1)) : grids;
});
