import { derived, no_grad } from "../autograd.js";
import { core } from "../device.js";
import { floats } from "../reductions.js";
import { scoped } from "../scope.js";
import { check, equal, range } from "../shapes.js";
import type { Shape } from "../shapes.js";
import { Tensor } from "../tensor.js";

type Optional = Tensor | null | undefined;

/** The weight and the bias broadcast. It also gives each mean and biased variance. */
function normalized(x: Tensor, axes: number[], weight: Optional, bias: Optional, eps: number): [Tensor, Tensor, Tensor] {
  const out = Tensor.empty(x.shape, floats(x.dtype)), rows = x.shape.map((size, axis) => (axes.includes(axis) ? 1 : size));
  const [mean, inverse, variance] = range(3).map(() => Tensor.empty(rows, "float32"));
  for (const parameter of [weight, bias]) floats(parameter?.dtype ?? x.dtype);
  core().call("normalize", out, mean, inverse, variance, x, axes, weight, bias, eps);
  const ofInput = (g: Tensor, ...saved: Tensor[]) => {
    const change = Tensor.empty(g.shape, g.dtype);
    core().call("normalize_backward", change, g, ...saved, axes);
    return change;
  };
  const ofWeight = (g: Tensor, input: Tensor, centre: Tensor, scale: Tensor) => g.mul(input.sub(centre).mul(scale));
  derived(out, [x, [x, mean, inverse, weight], ofInput], [weight, [x, mean, inverse], ofWeight], [bias, [], (g) => g]);
  return [out, mean, variance];
}

function lastAxes(x: Tensor, shape: Shape, ...parameters: Optional[]): number[] {
  check([x.shape.slice(-shape.length), ...parameters.map((one) => one?.shape ?? shape)].every((own) => equal(own, shape)), () =>
    `The input [${x.shape}] must end in the shape [${shape}], which any weight and bias must have.`);
  return range(shape.length, x.ndim - shape.length);
}

/** With ones after the channels, so that it broadcasts. */
function perChannel(vector: Optional, x: Tensor): Optional {
  check(!vector || equal(vector.shape, [x.size(1)]), () => `There are ${x.size(1)} channels, not [${vector?.shape}].`);
  return vector?.view([-1, ...x.shape.slice(2).map(() => 1)]);
}

export const layer_norm = scoped((x: Tensor, shape: Shape, weight?: Optional, bias?: Optional, eps: number = 1e-5): Tensor =>
  normalized(x, lastAxes(x, shape, weight, bias), weight, bias, eps)[0]);

export const rms_norm = scoped((x: Tensor, shape: Shape, weight?: Optional, eps: number = 2 ** -23): Tensor => {
  const wide = x.float(), result = wide.mul(wide.square().mean(lastAxes(x, shape, weight), true).add(eps).rsqrt());
  return (weight ? result.mul(weight) : result).to(floats(x.dtype));
});

export const group_norm = scoped((x: Tensor, groups: number, weight?: Optional, bias?: Optional, eps: number = 1e-5): Tensor => {
  check(x.size(1) % groups === 0, () => `${x.size(1)} channels do not make ${groups} groups.`);
  const [gain, shift] = [weight, bias].map((vector) => perChannel(vector, x)?.unflatten(0, [groups, -1]));
  return normalized(x.unflatten(1, [groups, -1]), range(x.ndim - 1, 2), gain, shift, eps)[0].view(x.shape);
});

export interface BatchNormOptions {
  training?: boolean;
  momentum?: number;
  eps?: number;
}

export const batch_norm = scoped(
  (x: Tensor, running_mean: Optional, running_var: Optional, weight?: Optional, bias?: Optional, options: BatchNormOptions = {}): Tensor => {
    const { training = false, momentum = 0.1, eps = 1e-5 } = options, count = x.numel() / x.size(1);
    const [centre, spread, gain, shift] = [running_mean, running_var, weight, bias].map((vector) => perChannel(vector, x));
    if (!training) {
      check(centre && spread, () => "Outside training, batch_norm needs the running statistics.");
      return x.sub(centre).mul(spread.add(eps).rsqrt().mul(gain ?? 1)).add(shift ?? 0).to(x.dtype);
    }
    check(count > 1, () => `Training needs more than one value for each channel, not the shape [${x.shape}].`);
    const [out, mean, variance] = normalized(x, [0, ...range(x.ndim - 2, 2)], gain, shift, eps);
    no_grad(() => {
      running_mean?.lerp_(mean.view(-1), momentum);
      running_var?.lerp_(variance.view(-1).mul(count / (count - 1)), momentum);
    });
    return out;
  },
);
