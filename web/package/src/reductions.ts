import { derived } from "./autograd.js";
import { core } from "./device.js";
import { isFloating } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { zeros } from "./factories.js";
import { div, where } from "./pointwise.js";
import { scope, scoped } from "./scope.js";
import { check, countOf, replaced, wrapDim, wrapDims } from "./shapes.js";
import type { Dims } from "./shapes.js";
import { Tensor, checkedTensor } from "./tensor.js";

export type Reduction = (x: Tensor, dim?: Dims, keepdim?: boolean) => Tensor;
/** It can also be taken apart as `[values, indices]`. */
export type Picked = [Tensor, Tensor] & { values: Tensor; indices: Tensor };

// Reducer::Kind
const SUM = 0, PRODUCT = 1, MAX = 4, MIN = 5, ARG_MAX = 7, ARG_MIN = 8;

/** `fold` fills a result that has ones along the axes, and may record its gradient. */
function reduction(type: (dtype: DType) => DType, fold: (out: Tensor, x: Tensor, axes: number[], count: number) => void): Reduction {
  return (x, dim, keepdim = false) =>
    scope(() => {
      const axes = wrapDims(dim, checkedTensor(x).ndim);
      const out = Tensor.empty(x.shape.map((size, axis) => (axes.includes(axis) ? 1 : size)), type(x.dtype));
      fold(out, x, axes, countOf(axes.map((axis) => x.shape[axis])));
      if (keepdim) return out;
      const squeezed = out.squeeze(axes);
      squeezed.storage.hasViews = false;
      return squeezed;
    });
}

const widened = (dtype: DType): DType => (isFloating(dtype) ? dtype : "int64");
/** @internal */
export function floats(dtype: DType): DType {
  if (!isFloating(dtype)) throw new TypeError(`This operator takes floats, not ${dtype}.`);
  return dtype;
}

export const sum: Reduction = reduction(widened, (out, x, axes) => {
  const { shape } = x;
  core().call("fold", out, x, axes, SUM);
  derived(out, [x, [], (g) => g.expand(shape)]);
});

export const mean: Reduction = reduction(floats, (out, x, axes, count) => {
  const { shape } = x;
  core().call("mean", out, x, axes);
  derived(out, [x, [], (g) => g.div(count).expand(shape)]);
});

export const prod: Reduction = reduction(widened, (out, x, axes) => {
  core().call("fold", out, x, axes, PRODUCT);
  // The product of the others, without dividing by a zero.
  const slope = (g: Tensor, input: Tensor) => {
    const isZero = input.eq(0), nonzero = where(isZero, 1, input);
    return g.mul(where(isZero.sum(axes, true).gt(isZero), 0, nonzero.prod(axes, true).div(nonzero)));
  };
  derived(out, [x, [x], slope]);
});

export const all: Reduction = reduction(() => "bool", (out, x, axes) => core().call("fold", out, x, axes, PRODUCT));
export const any: Reduction = reduction(() => "bool", (out, x, axes) => core().call("fold", out, x, axes, SUM));
export const count_nonzero = scoped((x: Tensor, dim?: Dims): Tensor => sum(x.ne(0), dim));

const checkNotEmpty = (count: number): void => check(count > 0, () => "There is no extreme of no elements.");

// Equal extremes share the gradient.
const extreme = (kind: number): Reduction =>
  reduction((dtype) => dtype, (out, x, axes, count) => {
    checkNotEmpty(count);
    core().call("fold", out, x, axes, kind);
    derived(out, [x, [x, out], (g, input: Tensor, result: Tensor) => g.div(input.eq(result).sum(axes, true)).mul(input.eq(result))]);
  });
export const amax = extreme(MAX), amin = extreme(MIN);

export const logsumexp = scoped((x: Tensor, dim?: Dims, keepdim: boolean = false): Tensor => {
  const top = amax(x.detach(), dim, true), shift = where(top.isinf(), 0, top);
  const result = x.sub(shift).exp().sum(dim, true).log().add(shift);
  return keepdim ? result : result.squeeze(dim);
});

type Spread = (x: Tensor, dim?: Dims, options?: { correction?: number; keepdim?: boolean }) => Tensor;
const spread = (isRoot: boolean): Spread => (x, dim, { correction = 1, keepdim = false } = {}) =>
  reduction(floats, (out, input, axes, count) => {
    const freedom = Math.max(count - correction, 0);
    core().call("variance", out, input, axes, freedom, isRoot);
    const slope = (g: Tensor, saved: Tensor, result: Tensor) =>
      saved.sub(saved.mean(axes, true)).mul((isRoot ? where(result.eq(0), 0, g.div(result)) : g.mul(2)).div(freedom));
    derived(out, [input, [input, out], slope]);
  })(x, dim, keepdim);
const variance = spread(false);
export const std = spread(true);
export { variance as var };

export const norm = (x: Tensor, p = 2, dim?: Dims, keepdim = false): Tensor =>
  reduction(floats, (out, input, axes) => {
    core().call("norm", out, input, axes, p);
    const slope = (g: Tensor, saved: Tensor, result: Tensor) => {
      const wins = saved.abs().eq(result);
      const share = Number.isFinite(p) ? saved.abs().div(result).pow(p - 1) : div(wins, wins.sum(axes, true));
      return where(saved.eq(0).logical_or(result.eq(0)), 0, g.mul(saved.sign()).mul(p === 0 ? 0 : share));
    };
    derived(out, [input, [input, out], slope]);
  })(x, dim, keepdim);

export const cumsum = scoped((x: Tensor, dim: number): Tensor => {
  const axis = wrapDim(dim, x.ndim), out = Tensor.empty(x.shape, widened(x.dtype));
  core().call("cumsum", out, x, axis);
  return derived(out, [x, [], (g) => g.flip(axis).cumsum(axis).flip(axis)]);
});

/** `pick` fills `count` elements along the axis, and says where each came from. */
function picked(x: Tensor, axis: number, count: number, pick: (values: Tensor, indices: Tensor) => void, squeezes = false): Picked {
  const { shape } = x;
  const both = scope((): [Tensor, Tensor] => {
    const values = Tensor.empty(replaced(shape, axis, count), x.dtype), indices = Tensor.empty(values.shape, "int64");
    pick(values, indices);
    derived(values, [x, [indices], (g, places: Tensor) => zeros(shape, { dtype: g.dtype }).scatter(axis, places, g)]);
    return squeezes ? [values.squeeze(axis), indices.squeeze(axis)] : [values, indices];
  });
  return Object.assign(both, { values: both[0], indices: both[1] }) as Picked;
}

function pickExtreme(kind: number, x: Tensor, dim: number, keepdim: boolean): Picked {
  const axis = wrapDim(dim, x.ndim);
  checkNotEmpty(x.shape[axis]);
  return picked(x, axis, 1, (values, indices) => core().call("extreme", values, indices, x, axis, kind), !keepdim);
}

export interface Extreme {
  (x: Tensor): Tensor;
  (x: Tensor, dim: number, keepdim?: boolean): Picked;
}
const extremeOf = (whole: Reduction, kind: number) =>
  ((x: Tensor, dim?: number, keepdim: boolean = false) => (dim === undefined ? whole(x) : pickExtreme(kind, x, dim, keepdim))) as Extreme;
export const max = extremeOf(amax, ARG_MAX), min = extremeOf(amin, ARG_MIN);

const placeOf = (kind: number) =>
  scoped((x: Tensor, dim?: number | null, keepdim: boolean = false): Tensor =>
    (dim == null ? pickExtreme(kind, x.flatten(), 0, false) : pickExtreme(kind, x, dim, keepdim)).indices);
export const argmax = placeOf(ARG_MAX), argmin = placeOf(ARG_MIN);

/** Equal elements keep their order, and NaN is the largest. */
export function topk(x: Tensor, k: number, dim = -1, largest = true): Picked {
  const axis = wrapDim(dim, x.ndim), rows = (y: Tensor) => y.transpose(axis, -1);
  check(Number.isInteger(k) && k >= 0 && k <= x.shape[axis], () => `There are no ${k} elements among ${x.shape[axis]}.`);
  return picked(x, axis, k, (values, indices) => core().call("sort", rows(values), rows(indices), rows(x), largest));
}

export const sort = (x: Tensor, dim = -1, descending = false): Picked => topk(x, x.size(dim), dim, descending);
export const argsort = scoped((x: Tensor, dim: number = -1, descending: boolean = false): Tensor => sort(x, dim, descending).indices);

/** @internal The flavours are those of ops::Softmax. */
export function softmaxOf(x: Tensor, dim: number, flavour: number): Tensor {
  const axes = [wrapDim(dim, x.ndim)], out = Tensor.empty(x.shape, floats(x.dtype));
  core().call("softmax", out, x, axes, flavour);
  const slope = (g: Tensor, result: Tensor) => {
    const change = Tensor.empty(g.shape, g.dtype);
    core().call("softmax_backward", change, g, result, axes, flavour);
    return change;
  };
  return derived(out, [x, [out], slope]);
}

export const softmax = (x: Tensor, dim: number): Tensor => softmaxOf(x, dim, 0);
export const log_softmax = (x: Tensor, dim: number): Tensor => softmaxOf(x, dim, 1);
