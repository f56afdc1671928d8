// Operators that apply a table of weights.
import { derived } from "../autograd.js";
import { operator } from "../operator.js";
import { affine } from "../products.js";
import { check, equal } from "../shapes.js";
import type { Tensor } from "../tensor.js";

export const linear = operator("linear", "(input: Tensor, weight: Tensor, bias: Tensor = null) => Tensor")(({ input, weight, bias }) => {
  check(!bias || equal(bias.shape, weight.shape.slice(0, -1)), () => `A bias of [${bias?.shape}] does not suit a weight of [${weight.shape}].`);
  return affine(input, weight.t(), bias);
});

/** The row `padding_idx` gets no gradient. */
export const embedding = operator("embedding", "(input: Tensor, weight: Tensor, padding_idx: int = null) => Tensor")(
  ({ input, weight, padding_idx }) => {
    const rows = weight.index_select(0, input.flatten()).view([...input.shape, ...weight.shape.slice(1)]), count = weight.size(0);
    if (padding_idx === null) return rows;
    check(padding_idx >= -count && padding_idx < count, () => `padding_idx ${padding_idx} is not among ${count} rows.`);
    const slope = (g: Tensor, indices: Tensor) => g.masked_fill(indices.eq((padding_idx + count) % count).unsqueeze(-1), 0);
    return derived(rows.detach(), [rows, [input], slope]);
  });

/** `num_classes` must be given, since the result's shape must be known without waiting. */
export const one_hot = operator("one_hot", "(input: Tensor, num_classes: int) => Tensor")(({ input, num_classes }) => {
  check(num_classes > 0, () => `num_classes must be positive, not ${num_classes}.`);
  return input.new_zeros([...input.shape, num_classes], { dtype: "int64" }).scatter_(-1, input.unsqueeze(-1), 1);
});
