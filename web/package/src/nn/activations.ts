import { derived } from "../autograd.js";
import { operator } from "../operator.js";
import { formula, where } from "../pointwise.js";
import { check } from "../shapes.js";
import type { Tensor } from "../tensor.js";
import { overwrite } from "../writing.js";

/** @internal */
export const applied = ({ input, inplace }: { input: Tensor; inplace: boolean }, compute: (x: Tensor) => Tensor): Tensor =>
  inplace ? overwrite(input, [], compute) : compute(input);

/** A formula whose gradient is the formula of that name with "_backward". */
const activated = (name: string, x: Tensor, ...numbers: number[]): Tensor =>
  derived(formula(name, [x, ...numbers]), [x, [x], (g, input: Tensor) => formula(`${name}_backward`, [g, input, ...numbers])]);

const plain = (name: string, compute = (x: Tensor) => activated(name, x)) =>
  operator(name, "(input: Tensor, inplace: boolean = false) => Tensor")((given) => applied(given, compute));

const bounded = (x: Tensor, low: number, high: number): Tensor =>
  derived(x.detach().clamp(low, high), [x, [x], (g, input: Tensor) => where(input.le(low).logical_or(input.ge(high)), 0, g)]);

const SELU_ALPHA = 1.6732632423543772, SELU_SCALE = 1.0507009873554805;

export const relu = plain("relu", (x) => x.relu()), relu6 = plain("relu6", (x) => bounded(x, 0, 6));
export const silu = plain("silu"), mish = plain("mish"), hardsigmoid = plain("hardsigmoid"), hardswish = plain("hardswish");
export const selu = plain("selu", (x) => activated("elu", x, SELU_ALPHA, SELU_SCALE, 1));

export const elu = operator("elu", "(input: Tensor, alpha: number = 1, inplace: boolean = false) => Tensor")((given) =>
  applied(given, (x) => activated("elu", x, given.alpha, 1, 1)));

export const hardtanh = operator("hardtanh", "(input: Tensor, min_val: number = -1, max_val: number = 1, inplace: boolean = false) => Tensor")(
  ({ min_val, max_val, ...given }) => {
    check(min_val <= max_val, () => `min_val ${min_val} is above max_val ${max_val}.`);
    return applied(given, (x) => bounded(x, min_val, max_val));
  });

export const leaky_relu = operator("leaky_relu", "(input: Tensor, negative_slope: number = 0.01, inplace: boolean = false) => Tensor")(
  ({ negative_slope: slope, ...given }) =>
    applied(given, (x) =>
      derived(formula("leaky_relu", [x, slope]), [x, [x], (g, input: Tensor) => formula("leaky_relu_backward", [input, g, slope])])));

export const gelu = operator("gelu", "(input: Tensor, approximate: 'none' | 'tanh' = 'none') => Tensor")(({ input, approximate }) =>
  activated(approximate === "tanh" ? "tanh_gelu" : "gelu", input));

export const softplus = operator("softplus", "(input: Tensor, beta: number = 1, threshold: number = 20) => Tensor")(
  ({ input, beta, threshold }) => activated("softplus", input, beta, threshold));

export const logsigmoid = operator("logsigmoid", "(input: Tensor) => Tensor")(({ input }) => activated("log_sigmoid", input));

export const glu = operator("glu", "(input: Tensor, dim: int = -1) => Tensor")(({ input, dim }) => {
  check(input.size(dim) % 2 === 0, () => `Dimension ${dim} of the shape [${input.shape}] has no halves.`);
  const [values, gates] = input.chunk(2, dim);
  return values.mul(gates.sigmoid());
});

// PyTorch guesses a missing dim, and has deprecated that.
const normalizing = (name: "softmax" | "log_softmax") =>
  operator(name, "(input: Tensor, dim: int, *, dtype: DType = null) => Tensor")(({ input, dim, dtype }) => input[name](dim, dtype));
export const softmax = normalizing("softmax"), log_softmax = normalizing("log_softmax");
