import { derived } from "../autograd.js";
import { core } from "../device.js";
import { DTYPES, floats, isFloating } from "../dtypes.js";
import { operator } from "../operator.js";
import { sub, where, xlogy } from "../pointwise.js";
import { check, equal, replaced } from "../shapes.js";
import { Tensor } from "../tensor.js";
import { logsigmoid } from "./activations.js";

const REDUCTIONS = { none: "Reduce::None", mean: "Reduce::Mean", sum: "Reduce::Sum" } as const;
type Reduction = keyof typeof REDUCTIONS;

/** @internal */
export const REDUCTION = "reduction: 'none' | 'mean' | 'sum' = 'mean'", OLD_AND_NEW = `size_average = null, reduce = null, ${REDUCTION}` as const;
/** @internal */
export const LABELS = `weight: Tensor = null, size_average = null, ignore_index: int = -100, reduce = null, ${REDUCTION}` as const;

const reduced = (losses: Tensor, reduction: Reduction): Tensor => (reduction === "none" ? losses : losses[reduction]());

interface Pair {
  input: Tensor;
  target: Tensor;
  reduction: Reduction;
  weight?: Tensor | null;
}

function pairwise({ input, target, reduction, weight }: Pair, loss: (x: Tensor, target: Tensor) => Tensor): Tensor {
  check(equal(input.shape, target.shape), () => `The target's shape [${target.shape}] is not the input's [${input.shape}].`);
  const losses = loss(input, target);
  return reduced(weight ? losses.mul(weight.expand(losses.shape)) : losses, reduction);
}

export const mse_loss = operator("mse_loss", `(input: Tensor, target: Tensor, ${OLD_AND_NEW}) => Tensor`)((given) =>
  pairwise(given, (x, target) => x.sub(target).square()));

export const l1_loss = operator("l1_loss", `(input: Tensor, target: Tensor, ${OLD_AND_NEW}) => Tensor`)((given) =>
  pairwise(given, (x, target) => x.sub(target).abs()));

function smoothed(gap: Tensor, width: number): Tensor {
  check(width >= 0, () => `The quadratic part cannot have the width ${width}.`);
  return width === 0 ? gap.abs() : where(gap.abs().lt(width), gap.square().mul(0.5).div(width), gap.abs().sub(width / 2));
}

export const smooth_l1_loss = operator("smooth_l1_loss", `(input: Tensor, target: Tensor, ${OLD_AND_NEW}, beta: number = 1) => Tensor`)(
  (given) => pairwise(given, (x, target) => smoothed(x.sub(target), given.beta)));

export const huber_loss = operator("huber_loss", `(input: Tensor, target: Tensor, ${REDUCTION}, delta: number = 1) => Tensor`)((given) => {
  check(given.delta > 0, () => `delta must be positive, not ${given.delta}.`);
  return pairwise(given, (x, target) => smoothed(x.sub(target), given.delta).mul(given.delta));
});

export const binary_cross_entropy = operator("binary_cross_entropy", `(input: Tensor, target: Tensor, weight: Tensor = null,
  ${OLD_AND_NEW}) => Tensor`)((given) =>
  pairwise(given, (x, target) => {
    // As in PyTorch, a chance of 0 or 1 gives a finite loss and a finite gradient.
    const chance = x.detach(), label = target.detach(), [yes, no] = [chance.log(), chance.neg().log1p()].map((log) => log.clamp(-100));
    return derived(
      label.sub(1).mul(no).sub(label.mul(yes)),
      [x, [x, target], (g, p: Tensor, y: Tensor) => g.mul(p.sub(y)).div(sub(1, p).mul(p).clamp(1e-12))],
      [target, [x], (g, p: Tensor) => g.mul(p.neg().log1p().sub(p.log()))],
    );
  }));

export const binary_cross_entropy_with_logits = operator("binary_cross_entropy_with_logits", `(input: Tensor, target: Tensor,
  weight: Tensor = null, ${OLD_AND_NEW}, pos_weight: Tensor = null) => Tensor`)(({ pos_weight, ...given }) =>
  pairwise(given, (x, target) => {
    const hits = pos_weight ? logsigmoid(x).mul(pos_weight.expand(x.shape).sub(1).mul(target).add(1)) : logsigmoid(x);
    return sub(1, target).mul(x).sub(hits);
  }));

/** @internal */
export const DIVERGENCE = "size_average = null, reduce = null, reduction: 'none' | 'mean' | 'sum' | 'batchmean' = 'mean', log_target: boolean = false";

export const kl_div = operator("kl_div", `(input: Tensor, target: Tensor, ${DIVERGENCE}) => Tensor`)(({ input, target, reduction, log_target }) => {
  const losses = log_target ? target.exp().mul(target.sub(input)) : xlogy(target, target).sub(target.mul(input));
  return reduction === "batchmean" ? losses.sum().div(input.shape[0] ?? 1) : reduced(losses, reduction);
});

/** The classes lie along dimension 1, or along the only one. */
export const nll_loss = operator("nll_loss", `(input: Tensor, target: Tensor, ${LABELS}) => Tensor`)((given) => {
  const { input: scores, target, weight, ignore_index, reduction } = given, { shape } = scores;
  if (scores.ndim === 1) return nll_loss({ ...given, input: scores.unsqueeze(0), target: target.unsqueeze(0) }).squeeze();
  if (DTYPES[target.dtype].kind !== 1) throw new TypeError(`Labels must be integers, not ${target.dtype}. Make them with { dtype: "int64" }.`);
  check(equal(target.shape, replaced(shape, 1)) && shape[1] > 0, () => `Scores of the shape [${shape}] do not suit labels of [${target.shape}].`);
  check(!weight || (equal(weight.shape, [shape[1]]) && weight.dtype === scores.dtype), () => `The weight must be ${scores.dtype} [${shape[1]}].`);
  const out = Tensor.empty(reduction === "none" ? target.shape : [], floats(scores.dtype)), total = Tensor.empty([], scores.dtype);
  core().call("nll_loss", out, total, scores, target, weight, ignore_index, REDUCTIONS[reduction]);
  const slope = (g: Tensor, labels: Tensor, weights: Tensor | null, divisor: Tensor) => {
    const change = Tensor.empty(shape, g.dtype);
    core().call("nll_loss_backward", change, reduction === "mean" ? g.div(divisor) : g, labels, weights, ignore_index);
    return change;
  };
  return derived(out, [scores, [target, weight, total], slope]);
});

/** The target holds integer labels, or each class's probability. */
export const cross_entropy = operator("cross_entropy", `(input: Tensor, target: Tensor, ${LABELS}, label_smoothing: number = 0) => Tensor`)(
  ({ input, label_smoothing: smoothing, ...given }) => {
    const { target, weight, ignore_index, reduction } = given, axis = input.ndim === 1 ? 0 : 1, classes = input.size(axis);
    check(smoothing >= 0 && smoothing <= 1, () => `label_smoothing lies between 0 and 1, unlike ${smoothing}.`);
    const logs = input.log_softmax(axis);
    const weighted = () => (weight ? logs.mul(weight.view([classes, ...input.shape.slice(2).map(() => 1)])) : logs);
    if (isFloating(target.dtype) && equal(target.shape, input.shape)) {
      check(ignore_index < 0, () => "ignore_index needs labels, not probabilities.");
      return reduced(weighted().mul(target.mul(1 - smoothing).add(smoothing / classes)).sum(axis).neg(), reduction);
    }
    const sharp = nll_loss(logs, given);
    if (smoothing === 0) return sharp;
    const even = weighted().sum(axis).neg().masked_fill(target.eq(ignore_index), 0);
    const totalWeight = () => nll_loss(logs.new_full([], -1).expand(logs.shape), { ...given, reduction: "sum" });
    return sharp.mul(1 - smoothing).add(reduction === "mean" ? even.sum().div(totalWeight()) : reduced(even, reduction),
      { alpha: smoothing / classes });
  });
