// Each function fills a tensor in place, unseen by autograd, and returns it.
import { no_grad } from "../autograd.js";
import { eye } from "../factories.js";
import { declared } from "../operator.js";
import { local } from "../scope.js";
import { check, countOf } from "../shapes.js";
import type { Tensor } from "../tensor.js";

function filled(tensor: Tensor, fill: () => unknown): Tensor {
  no_grad(() => local(() => void fill()));
  return tensor;
}

export const constant_ = declared("constant_", "(tensor: Tensor, val: number) => Tensor")(
  ({ tensor, val }) => filled(tensor, () => tensor.fill_(val)));
export const zeros_ = declared("zeros_", "(tensor: Tensor) => Tensor")(({ tensor }) => constant_(tensor, 0));
export const ones_ = declared("ones_", "(tensor: Tensor) => Tensor")(({ tensor }) => constant_(tensor, 1));

export const eye_ = declared("eye_", "(tensor: Tensor) => Tensor")(({ tensor }) => {
  check(tensor.ndim === 2, () => `eye_ takes a matrix, not the shape [${tensor.shape}].`);
  return filled(tensor, () => tensor.copy_(eye(tensor.size(0), tensor.size(1))));
});

export const uniform_ = declared("uniform_", "(tensor: Tensor, a: number = 0, b: number = 1) => Tensor")(({ tensor, a, b }) =>
  filled(tensor, () => tensor.uniform_(a, b)));
export const normal_ = declared("normal_", "(tensor: Tensor, mean: number = 0, std: number = 1) => Tensor")(({ tensor, mean, std }) =>
  filled(tensor, () => tensor.normal_(mean, std)));

const NONLINEARITY = `nonlinearity: 'linear' | 'conv1d' | 'conv2d' | 'conv3d' | 'conv_transpose1d' | 'conv_transpose2d' |
  'conv_transpose3d' | 'sigmoid' | 'tanh' | 'relu' | 'leaky_relu' | 'selu'`;

export const calculate_gain = declared("calculate_gain", `(${NONLINEARITY}, param: number = null) => number`)(({ nonlinearity, param }) => {
  const gains: Record<string, number> = { tanh: 5 / 3, relu: Math.SQRT2, leaky_relu: Math.sqrt(2 / (1 + (param ?? 0.01) ** 2)), selu: 3 / 4 };
  return gains[nonlinearity] ?? 1;
});

function fansOf({ shape }: Tensor): { fan_in: number; fan_out: number } {
  check(shape.length >= 2, () => `A weight needs at least two dimensions, not the shape [${shape}].`);
  return { fan_in: countOf(shape.slice(1)), fan_out: shape[0] * countOf(shape.slice(2)) };
}

/** Draws numbers with a mean of 0 and this standard deviation. */
type Draw = (tensor: Tensor, std: number) => Tensor;
const uniformly: Draw = (tensor, std) => uniform_(tensor, -Math.sqrt(3) * std, Math.sqrt(3) * std);
const normally: Draw = (tensor, std) => normal_(tensor, 0, std);

const xavier = (name: string, draw: Draw) =>
  declared(name, "(tensor: Tensor, gain: number = 1) => Tensor")(({ tensor, gain }) => {
    const { fan_in, fan_out } = fansOf(tensor);
    return draw(tensor, gain * Math.sqrt(2 / (fan_in + fan_out)));
  });
export const xavier_uniform_ = xavier("xavier_uniform_", uniformly), xavier_normal_ = xavier("xavier_normal_", normally);

const kaiming = (name: string, draw: Draw) =>
  declared(name, `(tensor: Tensor, a: number = 0, mode: 'fan_in' | 'fan_out' = 'fan_in', ${NONLINEARITY} = 'leaky_relu') => Tensor`)(
    ({ tensor, a, mode, nonlinearity }) => draw(tensor, calculate_gain(nonlinearity, a) / Math.sqrt(fansOf(tensor)[mode])));
export const kaiming_uniform_ = kaiming("kaiming_uniform_", uniformly), kaiming_normal_ = kaiming("kaiming_normal_", normally);

/** The bounds `a` and `b` must enclose at least `mean - std` to `mean + std`. */
export const trunc_normal_ = declared("trunc_normal_", "(tensor: Tensor, mean: number = 0, std: number = 1, a: number = -2, b: number = 2) => Tensor")(
  ({ tensor, mean, std, a, b }) => {
    check(a <= mean - std && mean + std <= b, () =>
      `The bounds ${a} and ${b} are within one standard deviation of the mean, which is not supported.`);
    // Nothing can wait to see whether a draw fell outside. Each does with a chance under a third, so after these rounds none is left.
    const rounds = 24;
    return filled(tensor, () => {
      tensor.normal_(mean, std);
      for (let round = 0; round < rounds; ++round)
        local(() => void tensor.copy_(tensor.where(tensor.ge(a).logical_and(tensor.le(b)), tensor.clone().normal_(mean, std))));
      tensor.clamp_(a, b);
    });
  });
