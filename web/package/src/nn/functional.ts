import { derived } from "../autograd.js";
import { core } from "../device.js";
import { ones, zeros } from "../factories.js";
import { formula, where } from "../pointwise.js";
import { affine } from "../products.js";
import { nextStream } from "../random.js";
import { floats, softmaxOf } from "../reductions.js";
import { scoped } from "../scope.js";
import { check, equal } from "../shapes.js";
import { Tensor } from "../tensor.js";

export { relu, sigmoid, silu, tanh } from "../pointwise.js";
export { log_softmax, softmax } from "../reductions.js";
export * from "./losses.js";
export * from "./normalization.js";
export {
  adaptive_avg_pool2d, avg_pool2d, conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, interpolate, max_pool2d, pad,
} from "./spatial.js";

const SAFE_SOFTMAX = 2;

export function gelu(x: Tensor, { approximate = "none" }: { approximate?: "none" | "tanh" } = {}): Tensor {
  check(approximate === "none" || approximate === "tanh", () => `approximate is "none" or "tanh", not "${approximate}".`);
  const name = approximate === "tanh" ? "tanh_gelu" : "gelu";
  return derived(formula(name, [x]), [x, [x], (g, input: Tensor) => formula(`${name}_backward`, [g, input])]);
}

export const leaky_relu = (x: Tensor, slope = 0.01): Tensor =>
  derived(formula("leaky_relu", [x, slope]), [x, [x], (g, input: Tensor) => formula("leaky_relu_backward", [input, g, slope])]);

export const softplus = (x: Tensor, beta = 1, threshold = 20): Tensor =>
  derived(formula("softplus", [x, beta, threshold]), [x, [x], (g, input: Tensor) => formula("softplus_backward", [g, input, beta, threshold])]);

export const linear = scoped((x: Tensor, weight: Tensor, bias?: Tensor | null): Tensor => {
  check(!bias || equal(bias.shape, weight.shape.slice(0, -1)), () => `A bias of [${bias?.shape}] does not suit a weight of [${weight.shape}].`);
  return affine(x, weight.t(), bias);
});

export const embedding = scoped((indices: Tensor, weight: Tensor): Tensor => {
  const rows = weight.index_select(0, indices.flatten()).view([...indices.shape, ...weight.shape.slice(1)]);
  rows.storage.hasViews = false;
  return rows;
});

export const one_hot = scoped((labels: Tensor, classes: number): Tensor =>
  zeros([...labels.shape, classes], { dtype: "int64" }).scatter(-1, labels.unsqueeze(-1), 1));

export const dropout = scoped((x: Tensor, p: number = 0.5, training: boolean = true): Tensor => {
  check(p >= 0 && p <= 1, () => `A probability lies between 0 and 1, unlike ${p}.`);
  if (!training || p === 0) return x.positive();
  const out = Tensor.empty(x.shape, floats(x.dtype)), mask = Tensor.empty(x.shape, "bool");
  core().call("dropout", out, mask, nextStream(), x, 1 - p);
  return derived(out, [x, [mask], (g, kept: Tensor) => g.mul(kept).mul(p === 1 ? 0 : 1 / (1 - p))]);
});

export interface AttentionOptions {
  /** Where it is bool, true lets a query see a key. Otherwise it is added to the scores. */
  attn_mask?: Tensor | null;
  dropout_p?: number;
  is_causal?: boolean;
  scale?: number;
}

export const scaled_dot_product_attention = scoped((query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions = {}): Tensor => {
  const { attn_mask, dropout_p = 0, is_causal = false, scale = query.size(-1) ** -0.5 } = options;
  let scores = query.float().matmul(key.float().transpose(-1, -2)).mul(scale);
  if (is_causal) scores = where(ones(scores.shape.slice(-2), { dtype: "bool" }).tril(), scores, -Infinity);
  if (attn_mask) scores = attn_mask.dtype === "bool" ? where(attn_mask, scores, -Infinity) : scores.add(attn_mask);
  return dropout(softmaxOf(scores, -1, SAFE_SOFTMAX), dropout_p).matmul(value.float()).to(floats(query.dtype));
});
