// Reading and writing at places that tensors name.
import { derived } from "./autograd.js";
import { core } from "./device.js";
import { DTYPES } from "./dtypes.js";
import { arange, tensor } from "./factories.js";
import { declared, operator, overloaded } from "./operator.js";
import { local } from "./scope.js";
import { broadcast, check, countOf, equal, range, replaced, wrapDim } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { described } from "./signature.js";
import { Tensor } from "./tensor.js";
import { overwrite } from "./writing.js";

function checkedIndex(index: Tensor): Tensor {
  if (DTYPES[index.dtype].kind === 1) return index;
  if (index.dtype === "bool") throw new TypeError("What a mask selects has no shape that is known without waiting. Use where or masked_fill.");
  throw new TypeError(`Indices must be integers, not ${index.dtype}. Make them with { dtype: "int64" }.`);
}

/** `index` has an element for each place, and may be shorter than `x` along the other axes. */
function axisOf(x: Tensor, dim: number, index: Tensor): number {
  const axis = wrapDim(dim, x.ndim);
  check(checkedIndex(index).ndim === x.ndim && index.shape.every((size, i) => i === axis || size <= x.shape[i]), () =>
    `Indices of the shape [${index.shape}] do not fit in [${x.shape}].`);
  return axis;
}

/** All of `index`'s elements along one axis, repeated along the others of `x`. */
function spreadOver(x: Tensor, axis: number, index: Tensor): Tensor {
  const along = checkedIndex(index).reshape(x.shape.map((_, i) => (i === axis ? index.numel() : 1)));
  return along.expand(replaced(x.shape, axis, index.numel()));
}

function vectorOver(x: Tensor, axis: number, index: Tensor): Tensor {
  check(index.ndim <= 1, () => `The indices must be a vector, not of the shape [${index.shape}].`);
  return spreadOver(x, axis, index);
}

function gathered(x: Tensor, axis: number, index: Tensor, wraps: boolean): Tensor {
  const out = Tensor.empty(index.shape, x.dtype), { shape } = x;
  core().call("gather", out, x, axis, index, wraps);
  const slope = (g: Tensor, places: Tensor) => {
    const sums = g.new_zeros(shape);
    core().call("scatter", sums, axis, places, wraps, g, "Combine::Add");
    return sums;
  };
  return derived(out, [x, [index], slope]);
}

export const gather = operator("gather", "(input: Tensor, dim: int, index: Tensor) => Tensor")(({ input, dim, index }) =>
  gathered(input, axisOf(input, dim, index), index, false));

export const take_along_dim = operator("take_along_dim", "(input: Tensor, indices: Tensor, dim: int = null) => Tensor")(
  ({ input, indices, dim }) => {
    if (dim === null) return take_along_dim(input.flatten(), indices.flatten(), 0);
    const axis = wrapDim(dim, input.ndim);
    check(indices.ndim === input.ndim, () => `Indices of the shape [${indices.shape}] do not fit in [${input.shape}].`);
    const shape = replaced(broadcast(replaced(input.shape, axis, 1), replaced(indices.shape, axis, 1)), axis, -1);
    return gathered(input.expand(shape), axis, checkedIndex(indices).expand(shape), true);
  });

export const index_select = operator("index_select", "(input: Tensor, dim: int, index: Tensor) => Tensor")(({ input, dim, index }) => {
  const axis = wrapDim(dim, input.ndim);
  return gathered(input, axis, vectorOver(input, axis, index), false);
});

/** A write to the elements at `index` along `axis` of a table. `values` has the shape of `index`. */
interface Scattering {
  axis: number;
  index: Tensor;
  values: Tensor;
  adds: boolean;
  wraps?: boolean;
}

function write(table: Tensor, { axis, index, values, adds, wraps }: Scattering): void {
  check(values.dtype === table.dtype, () => `${values} cannot be written into ${table}.`);
  const [places, source] = [index, values].map((x) => (x.storage === table.storage ? x.clone() : x));
  if (index.numel() > 0) core().call("scatter", table, axis, places, wraps, source, adds ? "Combine::Add" : "Combine::Assign");
}

function written(x: Tensor, scattering: Scattering): Tensor {
  const { axis, index, values, adds, wraps = false } = scattering, out = x.laidOut().clone();
  write(out, scattering);
  const ofTable = (g: Tensor, places: Tensor) =>
    adds ? g : written(g, { axis, index: places, values: g.new_zeros([]).expand(places.shape), adds, wraps });
  return derived(out, [x, [index], ofTable], [values, [index], (g, places: Tensor) => gathered(g, axis, places, wraps)]);
}

type Writer = (x: Tensor, scattering: Scattering) => Tensor;
/** Outside autograd, it touches only the elements that change. */
const writtenInPlace: Writer = (x, scattering) =>
  overwrite(x, [scattering.values], (old) => written(old, scattering), () => write(x, scattering));

const spread = (x: Tensor, value: number | boolean, shape: Shape): Tensor => x.new_full([], value).expand(shape);

function elementwise(x: Tensor, dim: number, index: Tensor, source: Tensor | number | boolean, adds: boolean): Scattering {
  const axis = axisOf(x, dim, index), all = source instanceof Tensor ? source : spread(x, source, index.shape);
  check(all.ndim === x.ndim, () => `${all} cannot be scattered into ${x}.`);
  return { axis, index, values: index.shape.reduce((values, size, i) => values.narrow(i, 0, size), all), adds };
}

function slicewise(x: Tensor, dim: number, index: Tensor, source: Tensor | number | boolean, adds: boolean): Scattering {
  const axis = wrapDim(dim, x.ndim), places = vectorOver(x, axis, index);
  const values = source instanceof Tensor ? source : spread(x, source, places.shape);
  check(equal(values.shape, places.shape), () => `The source must have the shape [${places.shape}], not [${values.shape}].`);
  return { axis, index: places, values, adds };
}

const scattering = (name: string, writer: Writer) =>
  overloaded(
    operator(name, "(input: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: 'add' = null) => Tensor")(
      ({ input, dim, index, src, reduce }) => writer(input, elementwise(input, dim, index, src, reduce === "add"))),
    operator(name, "(input: Tensor, dim: int, index: Tensor, value: Scalar, *, reduce: 'add' = null) => Tensor")(
      ({ input, dim, index, value, reduce }) => writer(input, elementwise(input, dim, index, value, reduce === "add"))),
  );
const scatterAdding = (name: string, writer: Writer) =>
  operator(name, "(input: Tensor, dim: int, index: Tensor, src: Tensor) => Tensor")(({ input, dim, index, src }) =>
    writer(input, elementwise(input, dim, index, src, true)));
const indexAdding = (name: string, writer: Writer) =>
  operator(name, "(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: number = 1) => Tensor")(
    ({ input, dim, index, source, alpha }) => writer(input, slicewise(input, dim, index, alpha === 1 ? source : source.mul(alpha), true)));
const indexCopying = (name: string, writer: Writer) =>
  operator(name, "(input: Tensor, dim: int, index: Tensor, source: Tensor) => Tensor")(({ input, dim, index, source }) =>
    writer(input, slicewise(input, dim, index, source, false)));
const indexFilling = (name: string, writer: Writer) =>
  operator(name, "(input: Tensor, dim: int, index: Tensor, value: Scalar) => Tensor")(({ input, dim, index, value }) =>
    writer(input, { ...slicewise(input, dim, index, value, false), wraps: true }));

export const scatter = scattering("scatter", written), scatter_ = scattering("scatter_", writtenInPlace);
export const scatter_add = scatterAdding("scatter_add", written), scatter_add_ = scatterAdding("scatter_add_", writtenInPlace);
export const index_add = indexAdding("index_add", written), index_add_ = indexAdding("index_add_", writtenInPlace);
export const index_copy = indexCopying("index_copy", written), index_copy_ = indexCopying("index_copy_", writtenInPlace);
export const index_fill = indexFilling("index_fill", written), index_fill_ = indexFilling("index_fill_", writtenInPlace);

type Indices = readonly (Tensor | null)[];

/** Several tensors of indices as one, into a table whose `axis` stands for all the axes that they index. */
class Selection {
  readonly axis: number;
  /** Of what is selected. */
  readonly shape: Shape;
  private readonly axes: number[];
  private readonly places: Tensor;

  constructor(private readonly whole: Shape, indices: Indices) {
    check(indices.length <= whole.length, () => `There are too many indices for the shape [${whole}].`);
    const axes = (this.axes = range(indices.length).filter((axis) => indices[axis]));
    check(axes.length > 0, () => "There is no tensor among the indices.");
    if (indices.some((one) => one?.dtype === "uint8"))
      throw new TypeError("PyTorch takes indices of uint8 for a mask. Use long() for places, or bool() for a mask.");
    // As in Python, the indices' axes come first unless they index neighbours.
    this.axis = axes.at(-1)! - axes[0] === axes.length - 1 ? axes[0] : 0;
    // Each index is looked up in a count, which checks its range and wraps it.
    const wrapped = (axis: number) => gathered(arange(whole[axis]), 0, checkedIndex(indices[axis]!).flatten(), true).view(indices[axis]!.shape);
    const combined = () => axes.slice(1).reduce((sum, axis) => sum.mul(whole[axis]).add(wrapped(axis)), wrapped(axes[0]));
    this.places = axes.length === 1 ? indices[axes[0]]! : combined();
    this.shape = whole.filter((_, axis) => !axes.includes(axis)).toSpliced(this.axis, 0, ...this.places.shape);
  }

  /** A view with the indexed axes side by side. */
  together(x: Tensor): Tensor {
    return x.movedim(this.axes, range(this.axes.length, this.axis));
  }

  table(x: Tensor): Tensor {
    return this.together(x).flatten(this.axis, this.axis + this.axes.length - 1);
  }

  fromTable(table: Tensor): Tensor {
    const together = table.view(replaced(table.shape, this.axis, ...this.axes.map((axis) => this.whole[axis])));
    return together.movedim(range(this.axes.length, this.axis), this.axes);
  }

  read(x: Tensor): Tensor {
    const table = this.table(x);
    return gathered(table, this.axis, spreadOver(table, this.axis, this.places), true).view(this.shape);
  }

  scattering(table: Tensor, values: Tensor, adds: boolean): Scattering {
    const index = spreadOver(table, this.axis, this.places);
    return { axis: this.axis, index, values: values.expand(this.shape).reshape(index.shape), adds, wraps: true };
  }
}

const isMask = (indices: Indices): indices is [Tensor] => indices.length === 1 && indices[0]?.dtype === "bool";

function putByMask(x: Tensor, mask: Tensor, values: Tensor, adds: boolean): Tensor {
  const rest = x.shape.slice(mask.ndim);
  check(equal(mask.shape, x.shape.slice(0, mask.ndim)), () => `A mask of the shape [${mask.shape}] does not fit [${x.shape}].`);
  check(countOf(values.shape.slice(0, Math.max(values.ndim - rest.length, 0))) === 1 && values.dtype === x.dtype, () =>
    `Every place of a mask must get the same ${x.dtype} [${rest}], not ${values}.`);
  const one = values.reshape(values.shape.slice(Math.max(values.ndim - rest.length, 0))).expand(rest);
  return (adds ? x.add(one) : one).where(mask.view([...mask.shape, ...rest.map(() => 1)]), x);
}

const PUT = "(input: Tensor, indices: Indices, values: Tensor, accumulate: boolean = false) => Tensor";

export const index_put = operator("index_put", PUT)(({ input, indices, values, accumulate }) => {
  if (isMask(indices)) return putByMask(input, indices[0], values, accumulate);
  const selection = new Selection(input.shape, indices), table = selection.table(input);
  return selection.fromTable(written(table, selection.scattering(table, values, accumulate))).contiguous();
});

/** As `x[rows, columns] = values` is in Python. A null among the indices stands for `:`. A mask must be the only index. */
export const index_put_ = declared("index_put_", PUT)(({ input, indices, values, accumulate }) => {
  const directly = () => {
    const selection = new Selection(input.shape, indices), table = selection.table(input);
    write(table, selection.scattering(table, values.storage === input.storage ? values.clone() : values, accumulate));
    if (table.storage !== input.storage) core().call("copy", input, selection.fromTable(table));
  };
  return overwrite(input, [values], (old) => index_put(old, indices, values, accumulate), isMask(indices) ? undefined : directly);
});

/** A place, a slice such as "1:", ":" or "::2", null for a new axis, "...", or a tensor or an array of places. */
export type Subscript = number | string | null | Tensor | readonly number[];

function sliced(x: Tensor, axis: number, text: string): Tensor {
  const bounds = /^\s*(-?\d+)?\s*:\s*(-?\d+)?\s*(?::\s*(-?\d+)?\s*)?$/.exec(text);
  check(bounds, () => `"${text}" is no slice.`);
  const [start, end, step] = bounds.slice(1).map((digits) => (digits === undefined ? undefined : Number(digits)));
  return x.slice(axis, start, end, step);
}

function places(subscript: unknown): Tensor {
  if (subscript instanceof Tensor) return subscript;
  if (Array.isArray(subscript) && subscript.every(Number.isInteger)) return tensor(subscript, { dtype: "int64" });
  throw new TypeError(`index takes numbers, slices such as "1:", null, "...", tensors and arrays of places, not ${described(subscript)}.`);
}

/** @internal */
export const index = (x: Tensor, subscripts: Subscript[]): Tensor =>
  local(() => {
    const spare = x.ndim - subscripts.filter((one) => one !== null && one !== "...").length, indices: (Tensor | null)[] = [];
    check(spare >= 0, () => `There are too many indices for the shape [${x.shape}].`);
    check(subscripts.indexOf("...") === subscripts.lastIndexOf("..."), () => 'index takes at most one "...".');
    let axis = 0, result = x.positive();
    for (const one of subscripts) {
      if (one === null) result = result.unsqueeze(axis++);
      else if (one === "...") axis += spare;
      else if (typeof one === "number") result = result.select(axis, one);
      else if (typeof one === "string") result = sliced(result, axis++, one);
      else indices[axis++] = places(one);
    }
    return indices.length > 0 ? new Selection(result.shape, indices).read(result) : result;
  });
