import { derived } from "./autograd.js";
import { core } from "./device.js";
import { scoped } from "./scope.js";
import { broadcast, check, countOf } from "./shapes.js";
import { Tensor, checkedTensor } from "./tensor.js";

const mT = (x: Tensor): Tensor => x.transpose(-1, -2);

/** Of two matrices or two batches of them. */
function product(left: Tensor, right: Tensor, bias?: Tensor | null): Tensor {
  const out = Tensor.empty([...left.shape.slice(0, -1), right.size(-1)], left.dtype);
  // A transposed weight's gradient is laid out as the weight is.
  const isTransposed = right.strides.at(-2) === 1;
  core().call("matmul", out, left, right, bias);
  return derived(
    out,
    [left, [right], (g, other: Tensor) => product(g, mT(other))],
    [right, [left], (g, other: Tensor) => (isTransposed ? mT(product(mT(g), other)) : product(mT(other), g))],
    [bias, [], (g) => g],
  );
}

/** @internal `bias` is a row, for a `right` of two axes. */
export const affine = scoped((left: Tensor, right: Tensor, bias?: Tensor | null): Tensor => {
  for (const x of [checkedTensor(right), bias ?? right]) {
    if (x.dtype !== checkedTensor(left).dtype || x.dtype === "bool") throw new TypeError(`${left} and ${x} cannot be multiplied.`);
  }
  check(left.ndim > 0 && right.ndim > 0 && left.size(-1) === right.size(right.ndim > 1 ? -2 : 0), () =>
    `The shapes [${left.shape}] and [${right.shape}] cannot be multiplied.`);
  let result;
  if (right.ndim === 1) result = affine(left, right.unsqueeze(1), bias).squeeze(-1);
  else if (left.ndim === 1) result = affine(left.unsqueeze(0), right, bias).squeeze(-2);
  else if (right.ndim === 2) result = product(left.flatten(0, -2), right, bias).view([...left.shape.slice(0, -1), right.size(1)]);
  else {
    const batch = broadcast(left.shape.slice(0, -2), right.shape.slice(0, -2));
    const batched = (x: Tensor) => x.expand([...batch, -1, -1]).reshape(countOf(batch), x.size(-2), x.size(-1));
    result = product(batched(left), batched(right)).view([...batch, left.size(-2), right.size(-1)]);
  }
  result.storage.hasViews = false;
  return result;
}) as (left: Tensor, right: Tensor, bias?: Tensor | null) => Tensor;

export const matmul = (left: Tensor, right: Tensor): Tensor => affine(left, right);

const ofRank = (rank: number) => (left: Tensor, right: Tensor): Tensor => {
  check(left.ndim === rank && right.ndim === rank && (rank < 3 || left.size(0) === right.size(0)), () =>
    `The shapes [${left.shape}] and [${right.shape}] do not suit this product; matmul takes any.`);
  return matmul(left, right);
};
export const dot = ofRank(1), mm = ofRank(2), bmm = ofRank(3);
export const outer = scoped((left: Tensor, right: Tensor): Tensor => left.unsqueeze(1).mul(right));
