import { derived } from "../autograd.js";
import { core } from "../device.js";
import { DTYPES } from "../dtypes.js";
import { formula, sub, where } from "../pointwise.js";
import { floats } from "../reductions.js";
import { scoped } from "../scope.js";
import { check, equal, replaced } from "../shapes.js";
import { Tensor } from "../tensor.js";

// In the order of ops::Reduce.
const REDUCTIONS = ["none", "mean", "sum"] as const;

export interface LossOptions {
  reduction?: (typeof REDUCTIONS)[number];
}

export interface LabelOptions extends LossOptions {
  weight?: Tensor;
  ignore_index?: number;
}

function numberOf(reduction: LossOptions["reduction"] = "mean"): number {
  check(REDUCTIONS.includes(reduction), () => `A reduction is one of ${REDUCTIONS}, not "${reduction}".`);
  return REDUCTIONS.indexOf(reduction);
}

const pairwise = (loss: (x: Tensor, target: Tensor) => Tensor) =>
  scoped((x: Tensor, target: Tensor, { reduction }: LossOptions = {}): Tensor => {
    check(equal(x.shape, target.shape), () => `The target's shape [${target.shape}] is not the input's [${x.shape}].`);
    const losses = loss(x, target);
    return [() => losses, () => losses.mean(), () => losses.sum()][numberOf(reduction)]();
  });

export const logsigmoid = (x: Tensor): Tensor =>
  derived(formula("log_sigmoid", [x]), [x, [x], (g, input: Tensor) => formula("log_sigmoid_backward", [g, input])]);

export const mse_loss = pairwise((x, target) => x.sub(target).square());
export const l1_loss = pairwise((x, target) => x.sub(target).abs());
export const smooth_l1_loss = pairwise((x, target) => {
  const gap = x.sub(target).abs();
  return where(gap.lt(1), gap.square().mul(0.5), gap.sub(0.5));
});
export const binary_cross_entropy_with_logits = pairwise((x, target) => sub(1, target).mul(x).sub(logsigmoid(x)));

/** The classes lie along axis 1, or along the only one. */
export const nll_loss = scoped((scores: Tensor, target: Tensor, options: LabelOptions = {}): Tensor => {
  if (scores.ndim === 1) return nll_loss(scores.unsqueeze(0), target.unsqueeze(0), options).squeeze();
  const { weight, ignore_index = -100 } = options, reduction = numberOf(options.reduction), { shape } = scores;
  if (DTYPES[target.dtype].kind !== 1) throw new TypeError(`Labels must be integers, not ${target.dtype}. Make them with { dtype: "int64" }.`);
  check(equal(target.shape, replaced(shape, 1)) && shape[1] > 0, () => `Scores of the shape [${shape}] do not suit labels of [${target.shape}].`);
  check(!weight || (equal(weight.shape, [shape[1]]) && weight.dtype === scores.dtype), () => `The weight must be ${scores.dtype} [${shape[1]}].`);
  const out = Tensor.empty(reduction === 0 ? target.shape : [], floats(scores.dtype)), total = Tensor.empty([], scores.dtype);
  core().call("nll_loss", out, total, scores, target, weight, ignore_index, reduction);
  const slope = (g: Tensor, labels: Tensor, weights: Tensor | undefined, divisor: Tensor) => {
    const change = Tensor.empty(shape, g.dtype);
    core().call("nll_loss_backward", change, REDUCTIONS[reduction] === "mean" ? g.div(divisor) : g, labels, weights, ignore_index);
    return change;
  };
  return derived(out, [scores, [target, weight, total], slope]);
}) as (scores: Tensor, target: Tensor, options?: LabelOptions) => Tensor;

export const cross_entropy = scoped((logits: Tensor, target: Tensor, options: LabelOptions = {}): Tensor =>
  nll_loss(logits.log_softmax(logits.ndim === 1 ? 0 : 1), target, options));
