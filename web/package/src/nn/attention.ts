import { derived, isTracked } from "../autograd.js";
import type { Rule } from "../autograd.js";
import { core } from "../device.js";
import { DTYPES, isFloating } from "../dtypes.js";
import { ones } from "../factories.js";
import { where } from "../pointwise.js";
import { floats, softmaxOf } from "../reductions.js";
import { scoped } from "../scope.js";
import { denseStrides, equal } from "../shapes.js";
import { Tensor } from "../tensor.js";
import { dropout } from "./dropout.js";

const SAFE_SOFTMAX = 2;

function isFusable(query: Tensor, key: Tensor, value: Tensor): boolean {
  const all = [query, key, value], { dtype, shape: [batches, heads, , features] } = query;
  return all.every((x) => x.ndim === 4 && x.numel() > 0 && x.dtype === dtype) && isFloating(dtype) &&
    equal(key.shape, value.shape) && equal(key.shape, [batches, heads, key.shape[2], features]) &&
    core().exports.can_attend(DTYPES[dtype].code, features, all.some(isTracked)) !== 0;
}

/** The scores never reach memory. */
function fused(inputs: Tensor[], bias: Tensor | undefined, scale: number, isCausal: boolean): Tensor {
  const { shape, dtype } = inputs[0], out = Tensor.empty(shape, dtype), logSums = Tensor.empty(shape.slice(0, 3), "float32");
  core().call("attention", out, logSums, ...inputs, bias, scale, isCausal);
  if (!inputs.some(isTracked)) return out;
  return derived(out, throughOne(inputs, [out, logSums, ...inputs, bias], scale, isCausal));
}

/** One call gives all three gradients, so they pass through a node for a tensor that would hold them in a row. */
function throughOne(inputs: Tensor[], saved: Rule[1], scale: number, isCausal: boolean): Rule {
  let total = 0;
  const places = inputs.map((x) => ({ shape: x.shape, offset: (total += x.numel()) - x.numel() }));
  const part = (all: Tensor, i: number) => all.laidOut(places[i].shape, denseStrides(places[i].shape), places[i].offset);
  const joint = derived(Tensor.empty([0], inputs[0].dtype).laidOut([total], [0]), ...inputs.map((x, i): Rule => [x, [], (all) => part(all, i)]));
  return [joint, saved, (grad, ...kept: Tensor[]) => {
    const all = Tensor.empty([total], grad.dtype);
    core().call("attention_backward", ...places.map((_, i) => part(all, i)), grad, ...kept, scale, isCausal);
    return all;
  }];
}

export interface AttentionOptions {
  /** Where it is bool, true lets a query see a key. Otherwise it is added to the scores. */
  attn_mask?: Tensor | null;
  dropout_p?: number;
  is_causal?: boolean;
  scale?: number;
}

export const scaled_dot_product_attention = scoped((query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions = {}): Tensor => {
  const { attn_mask, dropout_p = 0, is_causal = false, scale = query.size(-1) ** -0.5 } = options;
  if (dropout_p === 0 && !attn_mask?.requires_grad && isFusable(query, key, value)) {
    const bias = attn_mask?.dtype === "bool" ? where(attn_mask, 0, -Infinity) : attn_mask?.float();
    return fused([query, key, value], bias?.expand([...query.shape.slice(0, 3), key.shape[2]]), scale, is_causal);
  }
  let scores = query.float().matmul(key.float().transpose(-1, -2)).mul(scale);
  if (is_causal) scores = where(ones(scores.shape.slice(-2), { dtype: "bool" }).tril(), scores, -Infinity);
  if (attn_mask) scores = attn_mask.dtype === "bool" ? where(attn_mask, scores, -Infinity) : scores.add(attn_mask);
  return dropout(softmaxOf(scores, -1, SAFE_SOFTMAX), dropout_p).matmul(value.float()).to(floats(query.dtype));
});
