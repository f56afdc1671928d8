import { derived } from "../autograd.js";
import { zeros } from "../factories.js";
import { formula } from "../pointwise.js";
import { affine } from "../products.js";
import { scoped } from "../scope.js";
import { check, equal } from "../shapes.js";
import type { Tensor } from "../tensor.js";

export { relu, sigmoid, silu, tanh } from "../pointwise.js";
export { log_softmax, softmax } from "../reductions.js";
export * from "./attention.js";
export * from "./dropout.js";
export * from "./losses.js";
export * from "./normalization.js";
export {
  adaptive_avg_pool2d, avg_pool2d, conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, interpolate, max_pool2d, pad,
} from "./spatial.js";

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
