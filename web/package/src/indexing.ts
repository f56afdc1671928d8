import { derived } from "./autograd.js";
import type { Rule } from "./autograd.js";
import { core } from "./device.js";
import { DTYPES, promote } from "./dtypes.js";
import { full, zeros } from "./factories.js";
import { scoped } from "./scope.js";
import { check, equal, replaced, wrapDim } from "./shapes.js";
import { Tensor, checkedTensor } from "./tensor.js";

// ops::Combine
const ASSIGN = 0, ADD = 1;

function checkedIndex(index: Tensor): Tensor {
  if (DTYPES[checkedTensor(index).dtype].kind === 1) return index;
  throw new TypeError(`Indices must be integers, not ${index.dtype}. Make them with { dtype: "int64" }.`);
}

/** `index` has an element for each place, and may be shorter than `x` along the other axes. */
function axisOf(x: Tensor, dim: number, index: Tensor): number {
  const axis = wrapDim(dim, x.ndim);
  check(checkedIndex(index).ndim === x.ndim && index.shape.every((size, i) => i === axis || size <= x.shape[i]), () =>
    `Indices of the shape [${index.shape}] do not fit in [${x.shape}].`);
  return axis;
}

function gathered(x: Tensor, axis: number, index: Tensor, wraps: boolean): Tensor {
  const out = Tensor.empty(index.shape, x.dtype), { shape } = x;
  core().call("gather", out, x, axis, index, wraps);
  const slope = (g: Tensor, places: Tensor) => {
    const sums = zeros(shape, { dtype: g.dtype });
    core().call("scatter", sums, axis, places, wraps, g, ADD);
    return sums;
  };
  return derived(out, [x, [index], slope]);
}

export const gather = (x: Tensor, dim: number, index: Tensor): Tensor => gathered(x, axisOf(x, dim, index), index, false);

const scattering = (combine: number) =>
  scoped((x: Tensor, dim: number, index: Tensor, source: Tensor | number): Tensor => {
    const axis = axisOf(x, dim, index), out = x.laidOut().clone();
    let values = typeof source === "number" ? full([], source, { dtype: x.dtype }).expand(index.shape) : source;
    check(values.dtype === x.dtype && values.ndim === x.ndim, () => `${values} cannot be scattered into ${x}.`);
    for (const [i, size] of index.shape.entries()) values = values.narrow(i, 0, size);
    core().call("scatter", out, axis, index, false, values, combine);
    return derived(
      out,
      [x, [index], (g, places: Tensor) => (combine === ADD ? g : scatter(g, axis, places, 0))],
      [values, [index], (g, places: Tensor) => gather(g, axis, places)],
    );
  });
export const scatter: (x: Tensor, dim: number, index: Tensor, source: Tensor | number) => Tensor = scattering(ASSIGN);
export const scatter_add = scattering(ADD);

/** All of `index`'s elements along one axis, repeated along the others of `x`. */
function spreadOver(x: Tensor, axis: number, index: Tensor): Tensor {
  const along = checkedIndex(index).reshape(x.shape.map((_, i) => (i === axis ? index.numel() : 1)));
  return along.expand(replaced(x.shape, axis, index.numel()));
}

export const index_select = scoped((x: Tensor, dim: number, index: Tensor): Tensor => {
  check(checkedIndex(index).ndim <= 1, () => `index_select takes a vector of indices, not [${index.shape}].`);
  const axis = wrapDim(dim, x.ndim);
  return gathered(x, axis, spreadOver(x, axis, index), false);
});

export const index_add = scoped((x: Tensor, dim: number, index: Tensor, source: Tensor): Tensor => {
  const places = spreadOver(x, wrapDim(dim, x.ndim), index);
  check(equal(source.shape, places.shape), () => `The source must have the shape [${places.shape}], not [${source.shape}].`);
  return scatter_add(x, dim, places, source);
});

/** A place, a slice such as "1:", ":" or "::2", null for a new axis, "...", or a tensor of places. */
export type Subscript = number | string | null | Tensor;

/** As `x[...]` is in Python, with at most one tensor, whose axes take the place of the one that it indexes. */
export const index = scoped((x: Tensor, ...subscripts: Subscript[]): Tensor => {
  const spare = x.ndim - subscripts.filter((one) => one !== null && one !== "...").length;
  check(spare >= 0, () => `There are too many indices for the shape [${x.shape}].`);
  check(subscripts.filter((one) => one instanceof Tensor).length <= 1, () => "index takes at most one tensor; use gather.");
  check(subscripts.indexOf("...") === subscripts.lastIndexOf("..."), () => 'index takes at most one "...".');
  let axis = 0, result = x.positive();
  for (const one of subscripts) {
    if (one === null) result = result.unsqueeze(axis++);
    else if (one === "...") axis += spare;
    else if (typeof one === "number") result = result.select(axis, one);
    else if (typeof one === "string") {
      const bounds = /^\s*(-?\d+)?\s*:\s*(-?\d+)?\s*(?::\s*(-?\d+)?\s*)?$/.exec(one);
      check(bounds, () => `"${one}" is no slice.`);
      const [start, end, step] = bounds.slice(1).map((digits) => (digits === undefined ? undefined : Number(digits)));
      result = result.slice(axis++, start, end, step);
    } else {
      result = gathered(result, axis, spreadOver(result, axis, one), true).view(replaced(result.shape, axis, ...one.shape));
      axis += one.ndim;
    }
  }
  return result;
});

export function cat(parts: readonly Tensor[], dim = 0): Tensor {
  check(parts.length > 0, () => "There are no tensors to join.");
  const axis = wrapDim(dim, checkedTensor(parts[0]).ndim), others = replaced(parts[0].shape, axis);
  let end = 0;
  const rules = parts.map((part): Rule => {
    check(checkedTensor(part).ndim === parts[0].ndim && equal(replaced(part.shape, axis), others), () =>
      `The shapes [${parts[0].shape}] and [${part.shape}] cannot be joined along dimension ${dim}.`);
    const size = part.shape[axis], first = (end += size) - size;
    return [part, [], (g) => g.narrow(axis, first, size)];
  });
  const out = Tensor.empty(replaced(parts[0].shape, axis, end), parts.map((part) => part.dtype).reduce(promote));
  // A call has room for only so many arguments.
  for (let first = 0, place = 0; first < parts.length && out.numel() > 0; first += 256) {
    const some = parts.slice(first, first + 256).filter((part) => part.numel() > 0);
    const size = some.reduce((total, part) => total + part.shape[axis], 0);
    const room = out.laidOut(replaced(out.shape, axis, size), out.strides, ((place += size) - size) * out.strides[axis]);
    if (size > 0) core().call("concatenate", room, some, axis);
    room.dispose();
  }
  return derived(out, ...rules);
}

export const stack = scoped((parts: readonly Tensor[], dim: number = 0): Tensor => {
  for (const part of parts) check(equal(part.shape, parts[0].shape), () => `The shapes [${parts[0].shape}] and [${part.shape}] do not stack.`);
  return cat(parts.map((part) => part.unsqueeze(dim)), dim);
});

function triangle(x: Tensor, diagonal: number, isUpper: boolean): Tensor {
  check(x.ndim >= 2, () => `A triangle needs a matrix, not the shape [${x.shape}].`);
  const out = Tensor.empty(x.shape, x.dtype);
  core().call("triangle", out, x, diagonal, isUpper);
  return derived(out, [x, [], (g) => triangle(g, diagonal, isUpper)]);
}

export const tril = (x: Tensor, diagonal = 0): Tensor => triangle(x, diagonal, false);
export const triu = (x: Tensor, diagonal = 0): Tensor => triangle(x, diagonal, true);
