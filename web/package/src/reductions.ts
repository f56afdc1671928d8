import { derived } from "./autograd.js";
import type { Named } from "./core.js";
import { core } from "./device.js";
import { floats, isFloating } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { operator, overloaded } from "./operator.js";
import { div, maximum, minimum, where } from "./pointwise.js";
import { check, countOf, listedDims, replaced, wrapDim, wrapDims } from "./shapes.js";
import type { Dims } from "./shapes.js";
import type { Picked } from "./signature_types.js";
import { Tensor } from "./tensor.js";

/** Fills a result that has ones along the axes, and may record its gradient. */
type Fold = (out: Tensor, x: Tensor, axes: number[], count: number) => void;

function reduced(x: Tensor, dim: Dims, keepdim: boolean, dtype: DType, fold: Fold): Tensor {
  const axes = wrapDims(dim, x.ndim), out = Tensor.empty(x.shape.map((size, axis) => (axes.includes(axis) ? 1 : size)), dtype);
  fold(out, x, axes, countOf(axes.map((axis) => x.shape[axis])));
  return keepdim ? out : out.squeeze(axes);
}

const widened = (dtype: DType): DType => (isFloating(dtype) ? dtype : "int64");
const cast = (x: Tensor, dtype: DType | null): Tensor => (dtype ? x.to(dtype) : x);

const accumulation = (name: string, type: (dtype: DType) => DType, fold: Fold) =>
  operator(name, "(input: Tensor, dim: Ints = null, keepdim: boolean = false, *, dtype: DType = null) => Tensor")(
    ({ input, dim, keepdim, dtype }) => cast(reduced(cast(input, dtype), dim, keepdim, type(dtype ?? input.dtype), fold), dtype));

export const sum = accumulation("sum", widened, (out, x, axes) => {
  const { shape } = x;
  core().call("fold", out, x, axes, "Fold::Sum");
  derived(out, [x, [], (g) => g.expand(shape)]);
});

export const mean = accumulation("mean", floats, (out, x, axes, count) => {
  const { shape } = x;
  core().call("mean", out, x, axes);
  derived(out, [x, [], (g) => g.div(count).expand(shape)]);
});

export const prod = accumulation("prod", widened, (out, x, axes) => {
  core().call("fold", out, x, axes, "Fold::Product");
  // The product of the others, without dividing by a zero.
  const slope = (g: Tensor, input: Tensor) => {
    const isZero = input.eq(0), nonzero = where(isZero, 1, input);
    return g.mul(where(isZero.sum(axes, true).gt(isZero), 0, nonzero.prod(axes, true).div(nonzero)));
  };
  derived(out, [x, [x], slope]);
});

const ALONG = "(input: Tensor, dim: Ints = null, keepdim: boolean = false) => Tensor";

const logical = (name: string, kind: Named) =>
  operator(name, ALONG)(({ input, dim, keepdim }) => {
    const fold: Fold = (out, x, axes) => core().call("fold", out, x, axes, kind);
    const result = listedDims(dim, input.ndim).length === 0 ? input.ne(0) : reduced(input, dim, keepdim, "bool", fold);
    return input.dtype === "uint8" ? result.byte() : result;
  });
export const all = logical("all", "Fold::Product"), any = logical("any", "Fold::Sum");
export const count_nonzero = operator("count_nonzero", "(input: Tensor, dim: Ints = null) => Tensor")(({ input, dim }) => sum(input.ne(0), dim));

const checkNotEmpty = (count: number): void => check(count > 0, () => "There is no extreme of no elements.");

// Equal extremes share the gradient.
const extreme = (name: string, kind: Named) =>
  operator(name, ALONG)(({ input, dim, keepdim }) =>
    reduced(input, dim, keepdim, input.dtype, (out, x, axes, count) => {
      checkNotEmpty(count);
      core().call("fold", out, x, axes, kind);
      derived(out, [x, [x, out], (g, saved: Tensor, result: Tensor) => g.div(saved.eq(result).sum(axes, true)).mul(saved.eq(result))]);
    }));
export const amax = extreme("amax", "Fold::Max"), amin = extreme("amin", "Fold::Min");

export const logsumexp = operator("logsumexp", ALONG)(({ input, dim, keepdim }) => {
  const x = isFloating(input.dtype) ? input : input.float(), top = amax(x.detach(), dim, true), shift = where(top.isinf(), 0, top);
  const result = x.sub(shift).exp().sum(dim, true).log().add(shift);
  return keepdim ? result : result.squeeze(wrapDims(dim, x.ndim));
});

function spread(name: string, isRoot: boolean) {
  const compute = (input: Tensor, dim: Dims, correction: number, keepdim: boolean) =>
    reduced(input, dim, keepdim, floats(input.dtype), (out, x, axes, count) => {
      const freedom = Math.max(count - correction, 0);
      core().call("variance", out, x, axes, freedom, isRoot);
      const slope = (g: Tensor, saved: Tensor, result: Tensor) =>
        saved.sub(saved.mean(axes, true)).mul((isRoot ? where(result.eq(0), 0, g.div(result)) : g.mul(2)).div(freedom));
      derived(out, [x, [x, out], slope]);
    });
  return overloaded(
    operator(name, "(input: Tensor, dim: Ints = null, *, correction: number = null, keepdim: boolean = false) => Tensor")(
      ({ input, dim, correction, keepdim }) => compute(input, dim, correction ?? 1, keepdim)),
    operator(name, "(input: Tensor, dim: Ints | null, unbiased: boolean = true, keepdim: boolean = false) => Tensor")(
      ({ input, dim, unbiased, keepdim }) => compute(input, dim, Number(unbiased), keepdim)),
    operator(name, "(input: Tensor, unbiased: boolean) => Tensor")(({ input, unbiased }) => compute(input, null, Number(unbiased), false)),
  );
}
const variance = spread("var", false);
export const std = spread("std", true);
export { variance as var };

export const norm = operator("norm", `(input: Tensor, p: number | 'fro' = 'fro', dim: Ints = null, keepdim: boolean = false, *,
  dtype: DType = null) => Tensor`)(({ input, p: order, dim, keepdim, dtype }) =>
  reduced(cast(input, dtype), dim, keepdim, floats(dtype ?? input.dtype), (out, x, axes) => {
    const p = order === "fro" ? 2 : order;
    core().call("norm", out, x, axes, p);
    const slope = (g: Tensor, saved: Tensor, result: Tensor) => {
      const wins = saved.abs().eq(result);
      const share = Number.isFinite(p) ? saved.abs().div(result).pow(p - 1) : div(wins, wins.sum(axes, true));
      return where(saved.eq(0).logical_or(result.eq(0)), 0, g.mul(saved.sign()).mul(p === 0 ? 0 : share));
    };
    derived(out, [x, [x, out], slope]);
  }));

/** Along a dimension, a tensor that has none counts as a vector. */
const withAxis = (x: Tensor): Tensor => (x.ndim === 0 ? x.view(1) : x);
const asGiven = (result: Tensor, given: Tensor): Tensor => (given.ndim === 0 ? result.squeeze() : result);

export const cumsum = operator("cumsum", "(input: Tensor, dim: int, *, dtype: DType = null) => Tensor")(({ input, dim, dtype }) => {
  const x = withAxis(cast(input, dtype)), axis = wrapDim(dim, x.ndim), out = Tensor.empty(x.shape, widened(x.dtype));
  core().call("cumsum", out, x, axis);
  return cast(asGiven(derived(out, [x, [], (g) => g.flip(axis).cumsum(axis).flip(axis)]), input), dtype);
});

/** `pick` fills `count` elements along the axis, and says where each came from. */
function picked(
  input: Tensor, dim: number, count: number, keepdim: boolean, pick: (values: Tensor, indices: Tensor, x: Tensor, axis: number) => void,
): Picked {
  const x = withAxis(input), { shape } = x, axis = wrapDim(dim, x.ndim);
  const chosen = Tensor.empty(replaced(shape, axis, count), x.dtype), places = Tensor.empty(chosen.shape, "int64");
  pick(chosen, places, x, axis);
  derived(chosen, [x, [places], (g, saved: Tensor) => g.new_zeros(shape).scatter(axis, saved, g)]);
  const [values, indices] = [chosen, places].map((y) => (keepdim ? asGiven(y, input) : y.squeeze(axis)));
  return Object.assign([values, indices] as [Tensor, Tensor], { values, indices });
}

const pickExtreme = (kind: Named, input: Tensor, dim: number, keepdim: boolean): Picked =>
  picked(input, dim, 1, keepdim, (values, indices, x, axis) => {
    checkNotEmpty(x.shape[axis]);
    core().call("extreme", values, indices, x, axis, kind);
  });

const extremeOf = (name: string, kind: Named, whole: (x: Tensor) => Tensor, pairwise: (a: Tensor, b: Tensor) => Tensor) =>
  overloaded(
    operator(name, "(input: Tensor, dim: int, keepdim: boolean = false) => Picked")(
      ({ input, dim, keepdim }) => pickExtreme(kind, input, dim, keepdim)),
    operator(name, "(input: Tensor) => Tensor")(({ input }) => whole(input)),
    operator(name, "(input: Tensor, other: Tensor) => Tensor")(({ input, other }) => pairwise(input, other)),
  );
export const max = extremeOf("max", "Fold::ArgMax", amax, maximum), min = extremeOf("min", "Fold::ArgMin", amin, minimum);

const placeOf = (name: string, kind: Named) =>
  operator(name, "(input: Tensor, dim: int = null, keepdim: boolean = false) => Tensor")(({ input, dim, keepdim }) => {
    if (dim !== null) return pickExtreme(kind, input, dim, keepdim).indices;
    return pickExtreme(kind, input.flatten(), 0, false).indices.view(keepdim ? input.shape.map(() => 1) : []);
  });
export const argmax = placeOf("argmax", "Fold::ArgMax"), argmin = placeOf("argmin", "Fold::ArgMin");

/** The result is always sorted. Equal elements keep their order, and NaN is the largest. */
export const topk = operator("topk", "(input: Tensor, k: int, dim: int = -1, largest: boolean = true, sorted: boolean = true) => Picked")(
  ({ input, k, dim, largest }) => {
    const size = withAxis(input).size(dim);
    check(k >= 0 && k <= size, () => `There are no ${k} elements among ${size}.`);
    return picked(input, dim, k, true, (values, indices, x, axis) =>
      core().call("sort", ...[values, indices, x].map((y) => y.transpose(axis, -1)), largest));
  });

const SORT = "(input: Tensor, dim: int = -1, descending: boolean = false, *, stable: boolean = false)";
/** It is always stable. */
export const sort = operator("sort", `${SORT} => Picked`)(
  ({ input, dim, descending }) => topk(input, withAxis(input).size(dim), dim, descending));
export const argsort = operator("argsort", `${SORT} => Tensor`)(({ input, dim, descending }) => sort(input, dim, descending).indices);

/** @internal */
export function softmaxOf(x: Tensor, dim: number, flavour: Named): Tensor {
  const axes = [wrapDim(dim, x.ndim)], out = Tensor.empty(x.shape, floats(x.dtype));
  core().call("softmax", out, x, axes, flavour);
  const slope = (g: Tensor, result: Tensor) => {
    const change = Tensor.empty(g.shape, g.dtype);
    core().call("softmax_backward", change, g, result, axes, flavour);
    return change;
  };
  return derived(out, [x, [out], slope]);
}

const normalizing = (name: string, flavour: Named) =>
  operator(name, "(input: Tensor, dim: int, dtype: DType = null) => Tensor")(({ input, dim, dtype }) =>
    asGiven(softmaxOf(withAxis(cast(input, dtype)), dim, flavour), input));
export const softmax = normalizing("softmax", "Softmax::Plain"), log_softmax = normalizing("log_softmax", "Softmax::Log");
