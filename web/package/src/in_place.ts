import { derived, isTracked } from "./autograd.js";
import { core } from "./device.js";
import { DTYPES } from "./dtypes.js";
import { full_like } from "./factories.js";
import * as pointwise from "./pointwise.js";
import { randn, uniform } from "./random.js";
import { scope } from "./scope.js";
import { broadcast, check, equal } from "./shapes.js";
import { Tensor, checkedTensor } from "./tensor.js";
import type { Operand } from "./tensor.js";

/** Gives `x` the values of `compute`, which must make a new tensor. Fusion removes that again. */
function assign(x: Tensor, operands: unknown[], compute: (old: Tensor) => Tensor, casts = false): Tensor {
  const isRecorded = [checkedTensor(x), ...operands].some(isTracked);
  if (isTracked(x) && !x.node) throw new Error("A leaf that requires a gradient can be changed in place only under no_grad.");
  if (isRecorded && x.storage.hasViews)
    throw new Error("Autograd cannot follow a change in place to a tensor that has views, or is one. Make a new tensor instead.");
  check(x.shape.every((size, axis) => size <= 1 || x.strides[axis] !== 0), () => "An expanded tensor cannot be written to; clone it.");
  scope(() => {
    const result = compute(isRecorded ? x.clone() : x);
    check(equal(broadcast(x.shape, result.shape), x.shape), () => `The shape [${result.shape}] does not fit in [${x.shape}].`);
    if (!casts && DTYPES[result.dtype].kind > DTYPES[x.dtype].kind) throw new TypeError(`A result of ${result.dtype} cannot go in ${x.dtype}.`);
    core().call("copy", x, result);
    ++x.storage.version;
    if (isRecorded) x.node = derived(x.laidOut(), [result, [], (grad) => grad], [x, [], (grad) => full_like(grad, 0)]).node;
  });
  return x;
}

function inPlace<Rest extends unknown[]>(operator: (x: Tensor, ...rest: Rest) => Tensor): (x: Tensor, ...rest: Rest) => Tensor {
  return (x, ...rest) => assign(x, rest, (old) => operator(old, ...rest));
}

export const copy_ = (x: Tensor, source: Tensor): Tensor => assign(x, [source], () => checkedTensor(source).clone(), true);
export const fill_ = (x: Tensor, value: number | boolean): Tensor => assign(x, [], () => full_like(x, value));
export const zero_ = (x: Tensor): Tensor => fill_(x, 0);
export const uniform_ = (x: Tensor, from = 0, to = 1): Tensor => assign(x, [], () => uniform(x.shape, from, to, { dtype: x.dtype }));
export const normal_ = (x: Tensor, mean = 0, std = 1): Tensor => assign(x, [], () => randn(x.shape).mul(std).add(mean));

type Scaled = (x: Tensor, other: Operand, options?: { alpha?: number }) => Tensor;
type WithOne = (x: Tensor, other: Operand) => Tensor;
export const add_: Scaled = inPlace(pointwise.add), sub_: Scaled = inPlace(pointwise.sub);
export const mul_: WithOne = inPlace(pointwise.mul), div_: WithOne = inPlace(pointwise.div), pow_: WithOne = inPlace(pointwise.pow);
export const neg_: pointwise.Unary = inPlace(pointwise.neg), relu_: pointwise.Unary = inPlace(pointwise.relu);
export const lerp_ = inPlace(pointwise.lerp), clamp_ = inPlace(pointwise.clamp), masked_fill_ = inPlace(pointwise.masked_fill);
