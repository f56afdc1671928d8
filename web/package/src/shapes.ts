export type Shape = readonly number[];
/** One axis, several, or all. */
export type Dims = number | readonly number[] | null | undefined;

export const countOf = (shape: Shape): number => shape.reduce((a, b) => a * b, 1);
export const equal = (a: Shape, b: Shape): boolean => a.length === b.length && a.every((x, i) => x === b[i]);
export const range = (count: number, first = 0): number[] => Array.from({ length: count }, (_, i) => first + i);

export function replaced(list: Shape, index: number, ...items: number[]): number[] {
  return [...list.slice(0, index), ...items, ...list.slice(index + 1)];
}

export function check(condition: unknown, message: () => string): asserts condition {
  if (!condition) throw new RangeError(message());
}

export function checkedShape(shape: Shape): Shape {
  const isValid = Array.isArray(shape) && shape.length <= 16 && shape.every((x) => Number.isSafeInteger(x) && x >= 0);
  check(isValid, () => `A shape is an array of up to 16 whole sizes, not ${JSON.stringify(shape)}.`);
  return [...shape];
}

export function denseStrides(shape: Shape): number[] {
  const strides = shape.map(() => 1);
  for (let i = shape.length - 1; i > 0; --i) strides[i - 1] = strides[i] * Math.max(shape[i], 1);
  return strides;
}

/** Negative axes count from the end. */
export function wrapDim(dim: number, rank: number): number {
  check(Number.isInteger(dim) && dim >= -rank && dim < rank, () => `There is no dimension ${dim} among ${rank}.`);
  return dim < 0 ? dim + rank : dim;
}

export function wrapDims(dims: Dims, rank: number): number[] {
  const listed = [dims ?? []].flat();
  if (listed.length === 0 || (rank === 0 && listed.every((dim) => wrapDim(dim, 1) === 0))) return range(rank);
  const axes = listed.map((dim) => wrapDim(dim, rank));
  check(new Set(axes).size === axes.length, () => `The dimensions [${listed}] name one twice.`);
  return axes;
}

/** Unlike in a reduction, an empty list names no axis. */
export const listedDims = (dims: Dims, rank: number): number[] => (Array.isArray(dims) && dims.length === 0 ? [] : wrapDims(dims, rank));

/** The same number for each of `rank` axes, or the given ones. */
export function each(value: number | Shape, rank: number, least: number, name: string): Shape {
  const listed = [value].flat(), all = listed.length === 1 ? range(rank).map(() => listed[0]) : listed;
  check(all.length === rank && all.every((x) => x >= least), () =>
    `${name} must be ${rank} whole numbers from ${least}, or one for all, not ${JSON.stringify(value)}.`);
  return all;
}

export function broadcast(a: Shape, b: Shape): Shape {
  if (b.length > a.length) return broadcast(b, a);
  if (b.length === 0 || equal(a, b)) return a;
  return a.map((size, i) => {
    const other = b[i - a.length + b.length] ?? 1;
    check(size === other || size === 1 || other === 1, () => `The shapes [${a}] and [${b}] do not broadcast.`);
    return size === 1 ? other : size;
  });
}

/** Fills in the one size that may be -1. */
export function inferShape(wanted: Shape, count: number): Shape {
  const open = wanted.indexOf(-1), size = count / -countOf(wanted);
  const shape = open >= 0 && Number.isInteger(size) ? replaced(wanted, open, Math.abs(size)) : wanted;
  check(countOf(shape) === count && !shape.includes(-1), () => `The shape [${wanted}] cannot hold ${count} elements.`);
  return checkedShape(shape);
}

/** The strides that show the same elements in the same order under another shape, if any do. */
export function viewStrides(shape: Shape, strides: Shape, wanted: Shape): number[] | undefined {
  if (countOf(shape) <= 1) return denseStrides(wanted);
  // Runs of axes that are evenly spaced, fastest first.
  const runs: { size: number; stride: number }[] = [];
  for (let i = shape.length - 1; i >= 0; --i) {
    const last = runs.at(-1);
    if (last && last.size * last.stride === strides[i]) last.size *= shape[i];
    else if (shape[i] > 1) runs.push({ size: shape[i], stride: strides[i] });
  }
  const result = wanted.map(() => 1);
  for (let i = wanted.length - 1; i >= 0 && runs.length > 0; --i) {
    if (runs[0].size % wanted[i] !== 0) return undefined;
    result[i] = runs[0].stride;
    runs[0] = { size: runs[0].size / wanted[i], stride: runs[0].stride * wanted[i] };
    if (runs[0].size === 1) runs.shift();
  }
  return result;
}
