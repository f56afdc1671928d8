import { derived, isTracked } from "../autograd.js";
import type { Rule } from "../autograd.js";
import { core } from "../device.js";
import { DTYPES, floats, isFloating } from "../dtypes.js";
import { ones } from "../factories.js";
import { operator } from "../operator.js";
import { where } from "../pointwise.js";
import { softmaxOf } from "../reductions.js";
import { check, denseStrides, equal } from "../shapes.js";
import { Tensor } from "../tensor.js";
import { dropout } from "./dropout.js";

function isFusable(query: Tensor, key: Tensor, value: Tensor): boolean {
  const all = [query, key, value], { dtype, shape: [batches, heads, , features] } = query;
  return all.every((x) => x.ndim === 4 && x.numel() > 0 && x.dtype === dtype) && isFloating(dtype) &&
    equal(key.shape, value.shape) && equal(key.shape, [batches, heads, key.shape[2], features]) &&
    core().exports.can_attend(features) !== 0;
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

/** @internal What each query takes of each value, in float32. */
export function attentionWeights(query: Tensor, key: Tensor, mask: Tensor | null, isCausal: boolean, scale: number): Tensor {
  let scores = query.float().matmul(key.float().mT).mul(scale);
  if (isCausal) scores = where(ones(scores.shape.slice(-2), { dtype: "bool" }).tril(), scores, -Infinity);
  if (mask) scores = mask.dtype === "bool" ? where(mask.expand(scores.shape), scores, -Infinity) : scores.add(mask.expand(scores.shape));
  return softmaxOf(scores, -1, "Softmax::Safe");
}

function sharedAmongHeads(x: Tensor, query: Tensor): Tensor {
  check(query.size(-3) % x.size(-3) === 0, () => `${query.size(-3)} heads of queries cannot share ${x.size(-3)} of keys and values.`);
  return x.repeat_interleave(query.size(-3) / x.size(-3), -3);
}

/** Where `attn_mask` is bool, true lets a query see a key. Otherwise it is added to the scores. */
export const scaled_dot_product_attention = operator("scaled_dot_product_attention", `(query: Tensor, key: Tensor, value: Tensor,
  attn_mask: Tensor = null, dropout_p: number = 0, is_causal: boolean = false, *, scale: number = null,
  enable_gqa: boolean = false) => Tensor`)(({ query, attn_mask, dropout_p, is_causal, enable_gqa, ...given }) => {
  const [key, value] = [given.key, given.value].map((x) => (enable_gqa ? sharedAmongHeads(x, query) : x));
  const scale = given.scale ?? query.size(-1) ** -0.5;
  if (attn_mask && DTYPES[attn_mask.dtype].kind === 1) throw new TypeError(`attn_mask must be bool or floats, not ${attn_mask.dtype}.`);
  if (dropout_p === 0 && !attn_mask?.requires_grad && isFusable(query, key, value)) {
    const bias = attn_mask?.dtype === "bool" ? where(attn_mask, 0, -Infinity) : attn_mask?.float();
    return fused([query, key, value], bias?.expand([...query.shape.slice(0, 3), key.shape[2]]), scale, is_causal);
  }
  return dropout(attentionWeights(query, key, attn_mask, is_causal, scale), dropout_p).matmul(value.float()).to(floats(query.dtype));
});
