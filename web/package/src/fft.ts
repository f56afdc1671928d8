// Fourier transforms of any length. Inside, complex numbers are pairs of floats along a last axis.
import { cat, roll } from "./arranging.js";
import { derived } from "./autograd.js";
import { ComplexTensor, complex } from "./complex.js";
import { core } from "./device.js";
import { arange, zeros } from "./factories.js";
import { operator, overloaded } from "./operator.js";
import { where } from "./pointwise.js";
import { check, range, replaced, wrapDim, wrapDims } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Tensor } from "./tensor.js";

type Norm = "backward" | "ortho" | "forward" | null;
/** The axes of a transform, each with the length of the signal along it. */
type Lines = { axis: number; length: number }[];

/** As the kernels take pairs. */
const aligned = (pairs: Tensor): Tensor => (pairs.is_contiguous() && pairs.offset % 2 === 0 ? pairs : pairs.clone());
const halved = (length: number): number => Math.floor(length / 2) + 1;

/** Cut off, or padded with zeros. */
function resized(x: Tensor, axis: number, length: number): Tensor {
  const missing = length - x.shape[axis];
  return missing > 0 ? cat([x, zeros(replaced(x.shape, axis, missing))], axis) : missing < 0 ? x.narrow(axis, 0, length) : x;
}

function transform(pairs: Tensor, axis: number, isForward: boolean, scale: number): Tensor {
  const out = Tensor.empty(pairs.shape, "float32");
  core().call("fft", out, aligned(pairs), axis, isForward, scale);
  return derived(out, [pairs, [], (g) => transform(g, axis, !isForward, scale)]);
}

function fromReal(signal: Tensor, axis: number, scale: number): Tensor {
  const length = signal.shape[axis], out = Tensor.empty([...replaced(signal.shape, axis, halved(length)), 2], "float32");
  core().call("real_fft", out, signal, axis, scale);
  return derived(out, [signal, [], (g) => transform(resized(g, axis, length), axis, false, scale).select(-1, 0)]);
}

function toReal(pairs: Tensor, axis: number, length: number, scale: number): Tensor {
  const out = Tensor.empty(replaced(pairs.shape.slice(0, -1), axis, length), "float32");
  core().call("inverse_real_fft", out, aligned(pairs), axis, scale);
  return derived(out, [pairs, [], (g) => {
    // These frequencies also stand for their mirror images.
    const spectrum = fromReal(g, axis, scale);
    spectrum.slice(axis, 1, Math.ceil(length / 2)).mul_(2);
    return spectrum;
  }]);
}

function scaleOf(length: number, norm: Norm, isForward: boolean): number {
  return norm === "ortho" ? length ** -0.5 : (norm === "forward") === isForward ? 1 / length : 1;
}

function realSignal(x: Tensor): Tensor {
  if (x.dtype === "float16" || x.dtype === "bfloat16") throw new TypeError(`A Fourier transform takes float32, not ${x.dtype}.`);
  return x.float();
}

const pairsOf = (x: Tensor | ComplexTensor): Tensor => (x instanceof ComplexTensor ? x : complex(realSignal(x), zeros([]))).wrapped;

function along(pairs: Tensor, lines: Lines, norm: Norm, isForward: boolean): Tensor {
  return lines.reduce((x, { axis, length }) => transform(resized(x, axis, length), axis, isForward, scaleOf(length, norm, isForward)), pairs);
}

/** With `isHalved`, the last of the axes holds half a spectrum. */
function linesOf(shape: Shape, sizes: Shape | null, dims: number | Shape | null, isHalved = false): Lines {
  const listed = dims === null ? range(sizes?.length ?? shape.length, -(sizes?.length ?? shape.length)) : [dims].flat();
  check(listed.length > 0 && (sizes ?? listed).length === listed.length, () => `A transform needs dimensions, and as many sizes, not [${listed}] and [${sizes ?? ""}].`);
  wrapDims(listed, shape.length);
  return listed.map((dim, i) => {
    const axis = wrapDim(dim, shape.length), own = isHalved && i === listed.length - 1 ? 2 * (shape[axis] - 1) : shape[axis];
    const length = !sizes || sizes[i] === -1 ? own : sizes[i];
    check(length > 0, () => `A transform cannot have ${length} points.`);
    return { axis, length };
  });
}

type Given<Input> = { input: Input; s: Shape | null; dim: number | Shape | null; norm: Norm };

const complexTransform = (isForward: boolean) => ({ input, s, dim, norm }: Given<Tensor | ComplexTensor>): ComplexTensor =>
  new ComplexTensor(along(pairsOf(input), linesOf(input.shape, s, dim), norm, isForward));

function realTransform({ input, s, dim, norm }: Given<Tensor>): ComplexTensor {
  const lines = linesOf(input.shape, s, dim), { axis, length } = lines.pop()!;
  return new ComplexTensor(along(fromReal(resized(realSignal(input), axis, length), axis, scaleOf(length, norm, true)), lines, norm, true));
}

function inverseRealTransform({ input, s, dim, norm }: Given<Tensor | ComplexTensor>): Tensor {
  const lines = linesOf(input.shape, s, dim, true), { axis, length } = lines.pop()!;
  return toReal(along(resized(pairsOf(input), axis, halved(length)), lines, norm, false), axis, length, scaleOf(length, norm, false));
}

const inOne = <Input, Result>(general: (given: Given<Input>) => Result) => ({ n, ...rest }: Omit<Given<Input>, "s"> & { n: number | null }) => {
  check(n === null || n > 0, () => `A transform cannot have ${n} points.`);
  return general({ ...rest, s: n === null ? null : [n] });
};

const ANY = "input: Tensor | ComplexTensor", NORM = "norm: 'backward' | 'ortho' | 'forward' = null";
const ONE = `n: int = null, dim: int = -1, ${NORM}` as const, TWO = `s: int[] = null, dim: int[] = [-2,-1], ${NORM}` as const;
const MANY = `s: int[] = null, dim: Ints = null, ${NORM}` as const;

export const fft = operator("fft", `(${ANY}, ${ONE}) => ComplexTensor`)(inOne(complexTransform(true)));
export const fft2 = operator("fft2", `(${ANY}, ${TWO}) => ComplexTensor`)(complexTransform(true));
export const fftn = operator("fftn", `(${ANY}, ${MANY}) => ComplexTensor`)(complexTransform(true));
export const ifft = operator("ifft", `(${ANY}, ${ONE}) => ComplexTensor`)(inOne(complexTransform(false)));
export const ifft2 = operator("ifft2", `(${ANY}, ${TWO}) => ComplexTensor`)(complexTransform(false));
export const ifftn = operator("ifftn", `(${ANY}, ${MANY}) => ComplexTensor`)(complexTransform(false));
export const rfft = operator("rfft", `(input: Tensor, ${ONE}) => ComplexTensor`)(inOne(realTransform));
export const rfft2 = operator("rfft2", `(input: Tensor, ${TWO}) => ComplexTensor`)(realTransform);
export const rfftn = operator("rfftn", `(input: Tensor, ${MANY}) => ComplexTensor`)(realTransform);
export const irfft = operator("irfft", `(${ANY}, ${ONE}) => Tensor`)(inOne(inverseRealTransform));
export const irfft2 = operator("irfft2", `(${ANY}, ${TWO}) => Tensor`)(inverseRealTransform);
export const irfftn = operator("irfftn", `(${ANY}, ${MANY}) => Tensor`)(inverseRealTransform);

export const fftfreq = operator("fftfreq", "(n: int, d: number = 1) => Tensor")(({ n, d }) => {
  const places = arange(n, { dtype: "float32" });
  return where(places.lt(n / 2), places, places.sub(n)).mul(1 / (n * d));
});
export const rfftfreq = operator("rfftfreq", "(n: int, d: number = 1) => Tensor")(({ n, d }) =>
  arange(halved(n), { dtype: "float32" }).mul(1 / (n * d)));

/** It moves the frequency 0 to the middle, or with a `sign` of -1 back. */
function shift(name: string, sign: number) {
  const shifted = (x: Tensor, rank: number, dim: number | Shape | null) => {
    const axes = wrapDims(dim, rank);
    return roll(x, axes.map((axis) => sign * Math.floor(x.shape[axis] / 2)), axes);
  };
  return overloaded(
    operator(name, "(input: Tensor, dim: Ints = null) => Tensor")(({ input, dim }) => shifted(input, input.ndim, dim)),
    operator(name, "(input: ComplexTensor, dim: Ints = null) => ComplexTensor")(({ input, dim }) => new ComplexTensor(shifted(input.wrapped, input.ndim, dim))),
  );
}
export const fftshift = shift("fftshift", 1), ifftshift = shift("ifftshift", -1);
