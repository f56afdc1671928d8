import { derived } from "./autograd.js";
import { core } from "./device.js";
import { operator } from "./operator.js";
import { broadcast, check, countOf } from "./shapes.js";
import { Tensor } from "./tensor.js";

/** Of two matrices or two batches of them. */
function product(left: Tensor, right: Tensor, bias?: Tensor | null): Tensor {
  const out = Tensor.empty([...left.shape.slice(0, -1), right.size(-1)], left.dtype);
  // A transposed weight's gradient is laid out as the weight is.
  const isTransposed = right.strides.at(-2) === 1;
  core().call("matmul", out, left, right, bias);
  return derived(
    out,
    [left, [right], (g, other: Tensor) => product(g, other.mT)],
    [right, [left], (g, other: Tensor) => (isTransposed ? product(g.mT, other).mT : product(other.mT, g))],
    [bias, [], (g) => g],
  );
}

/** @internal `bias` is a row, for a `right` of two axes. */
export function affine(left: Tensor, right: Tensor, bias?: Tensor | null): Tensor {
  for (const x of [right, bias ?? right]) {
    if (x.dtype !== left.dtype || x.dtype === "bool") throw new TypeError(`${left} and ${x} cannot be multiplied.`);
  }
  check(left.ndim > 0 && right.ndim > 0 && left.size(-1) === right.size(right.ndim > 1 ? -2 : 0), () =>
    `The shapes [${left.shape}] and [${right.shape}] cannot be multiplied.`);
  if (right.ndim === 1) return affine(left, right.unsqueeze(1), bias).squeeze(-1);
  if (left.ndim === 1) return affine(left.unsqueeze(0), right, bias).squeeze(-2);
  if (right.ndim === 2) return product(left.flatten(0, -2), right, bias).view([...left.shape.slice(0, -1), right.size(1)]);
  const batch = broadcast(left.shape.slice(0, -2), right.shape.slice(0, -2));
  const batched = (x: Tensor) => x.expand([...batch, -1, -1]).reshape(countOf(batch), x.size(-2), x.size(-1));
  return product(batched(left), batched(right)).view([...batch, left.size(-2), right.size(-1)]);
}

function ofRanks(left: Tensor, leftRank: number, right: Tensor, rightRank: number): Tensor {
  check(left.ndim === leftRank && right.ndim === rightRank && (leftRank < 3 || left.size(0) === right.size(0)), () =>
    `The shapes [${left.shape}] and [${right.shape}] do not suit this product; matmul takes any.`);
  return affine(left, right);
}

export const matmul = operator("matmul", "(input: Tensor, other: Tensor) => Tensor")(({ input, other }) => affine(input, other));
export const dot = operator("dot", "(input: Tensor, tensor: Tensor) => Tensor")(({ input, tensor }) => ofRanks(input, 1, tensor, 1));
export const mv = operator("mv", "(input: Tensor, vec: Tensor) => Tensor")(({ input, vec }) => ofRanks(input, 2, vec, 1));
export const mm = operator("mm", "(input: Tensor, mat2: Tensor) => Tensor")(({ input, mat2 }) => ofRanks(input, 2, mat2, 2));
export const bmm = operator("bmm", "(input: Tensor, mat2: Tensor) => Tensor")(({ input, mat2 }) => ofRanks(input, 3, mat2, 3));

export const outer = operator("outer", "(input: Tensor, vec2: Tensor) => Tensor")(({ input, vec2 }) => {
  check(input.ndim === 1 && vec2.ndim === 1, () => `outer takes vectors, not the shapes [${input.shape}] and [${vec2.shape}].`);
  return input.unsqueeze(1).mul(vec2);
});

/** With a `beta` of 0, not even a NaN in `input` counts. */
function added(input: Tensor, beta: number, result: Tensor, alpha: number): Tensor {
  if (input.dtype !== result.dtype) throw new TypeError(`${input} cannot be added to a product of ${result.dtype}.`);
  const term = input.expand(result.shape);
  return (beta === 0 ? term.masked_fill(term.new_ones([], { dtype: "bool" }), 0) : term.mul(beta)).add(result, { alpha });
}

export const addmm = operator("addmm", "(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: number = 1, alpha: number = 1) => Tensor")(
  ({ input, mat1, mat2, beta, alpha }) => added(input, beta, mm(mat1, mat2), alpha));
export const baddbmm = operator("baddbmm", "(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: number = 1, alpha: number = 1) => Tensor")(
  ({ input, batch1, batch2, beta, alpha }) => added(input, beta, bmm(batch1, batch2), alpha));
