import { stack } from "../arranging.js";
import { no_grad } from "../autograd.js";
import { zeros } from "../factories.js";
import { operator } from "../operator.js";
import { listOf } from "../signature.js";
import type { Tensor } from "../tensor.js";

const gradientsOf = (parameters: Tensor | Iterable<Tensor>): Tensor[] => listOf(parameters).flatMap((parameter) => parameter.grad ?? []);

/** Scales the gradients down so that their joint norm is at most `max_norm`, and returns what it was. */
export const clip_grad_norm_ = operator("clip_grad_norm_", `(parameters: Tensors, max_norm: number, norm_type: number = 2,
  error_if_nonfinite = false) => Tensor`)(({ parameters, max_norm, norm_type }) =>
  no_grad(() => {
    const grads = gradientsOf(parameters);
    const total = grads.length > 0 ? stack(grads.map((grad) => grad.norm(norm_type))).norm(norm_type) : zeros([]);
    const factor = total.add(1e-6).reciprocal().mul(max_norm).clamp(null, 1);
    for (const grad of grads) grad.mul_(factor);
    return total;
  }));

export const clip_grad_value_ = operator("clip_grad_value_", "(parameters: Tensors, clip_value: number) => void")(({ parameters, clip_value }) => {
  for (const grad of gradientsOf(parameters)) grad.clamp_(-clip_value, clip_value);
});
