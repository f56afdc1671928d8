import { derived, no_grad } from "../autograd.js";
import { core } from "../device.js";
import { floats } from "../dtypes.js";
import { operator } from "../operator.js";
import { broadcast, check, equal, range } from "../shapes.js";
import type { Shape } from "../shapes.js";
import type { Bound, OneLine } from "../signature_types.js";
import { Tensor } from "../tensor.js";
import type { Operand } from "../tensor.js";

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

export const layer_norm = operator("layer_norm", `(input: Tensor, normalized_shape: int[], weight: Tensor = null, bias: Tensor = null,
  eps: number = 1e-5) => Tensor`)(({ input, normalized_shape, weight, bias, eps }) =>
  normalized(input, lastAxes(input, normalized_shape, weight, bias), weight, bias, eps)[0]);

export const rms_norm = operator("rms_norm", "(input: Tensor, normalized_shape: int[], weight: Tensor = null, eps: number = null) => Tensor")(
  ({ input, normalized_shape, weight, eps }) => {
    const wide = input.float(), squares = wide.square().mean(lastAxes(input, normalized_shape, weight), true);
    const result = wide.mul(squares.add(eps ?? 2 ** -23).rsqrt());
    return (weight ? result.mul(weight) : result).to(floats(input.dtype));
  });

export const group_norm = operator("group_norm", `(input: Tensor, num_groups: int, weight: Tensor = null, bias: Tensor = null,
  eps: number = 1e-5) => Tensor`)(({ input: x, num_groups: groups, weight, bias, eps }) => {
  check(x.size(1) % groups === 0, () => `${x.size(1)} channels do not make ${groups} groups.`);
  const [gain, shift] = [weight, bias].map((vector) => perChannel(vector, x)?.unflatten(0, [groups, -1]));
  return normalized(x.unflatten(1, [groups, -1]), range(x.ndim - 1, 2), gain, shift, eps)[0].view(x.shape);
});

const BATCH_NORM = `(input: Tensor, running_mean: Tensor | null, running_var: Tensor | null, weight: Tensor = null, bias: Tensor = null,
  training: boolean = false, momentum: number = 0.1, eps: number = 1e-5) => Tensor`;

/** @internal The momentum may be on the GPU. */
export function batchNormalized(given: Omit<Bound<OneLine<typeof BATCH_NORM>>, "momentum">, momentum: Operand): Tensor {
  const { input: x, running_mean, running_var, weight, bias, training, eps } = given, count = x.numel() / x.size(1);
  const [centre, spread, gain, shift] = [running_mean, running_var, weight, bias].map((vector) => perChannel(vector, x));
  if (!training) {
    check(centre && spread, () => "Outside training, batch_norm needs the running statistics.");
    return x.float().sub(centre).mul(spread.float().add(eps).rsqrt().mul(gain ?? 1)).add(shift ?? 0).to(floats(x.dtype));
  }
  check(count > 1, () => `Training needs more than one value for each channel, not the shape [${x.shape}].`);
  const [out, mean, variance] = normalized(x, [0, ...range(x.ndim - 2, 2)], gain, shift, eps);
  no_grad(() => {
    running_mean?.lerp_(mean.view(-1), momentum);
    running_var?.lerp_(variance.view(-1).mul(count / (count - 1)), momentum);
  });
  return out;
}

export const batch_norm = operator("batch_norm", BATCH_NORM)((given) => batchNormalized(given, given.momentum));

export const normalize = operator("normalize", "(input: Tensor, p: number = 2, dim: Ints = 1, eps: number = 1e-12) => Tensor")(
  ({ input, p, dim, eps }) => input.div(input.norm(p, dim, true).clamp(eps)));

export const cosine_similarity = operator("cosine_similarity", "(x1: Tensor, x2: Tensor, dim: int = 1, eps: number = 1e-8) => Tensor")(
  ({ x1, x2, dim, eps }) => {
    const shape = broadcast(x1.shape, x2.shape);
    const [first, second] = [x1, x2].map((x) => {
      // As in PyTorch, the gradient passes the lower bound of the length.
      const all = x.expand(shape), length = all.norm(2, dim, true);
      return all.div(derived(length.detach().clamp(eps), [length, [], (g) => g]));
    });
    return first.mul(second).sum(dim);
  });
