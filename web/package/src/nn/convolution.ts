import { derived } from "../autograd.js";
import { core } from "../device.js";
import { floats } from "../dtypes.js";
import { operator } from "../operator.js";
import { check, each, equal, range } from "../shapes.js";
import type { Shape } from "../shapes.js";
import { Tensor } from "../tensor.js";
import { batched, pad } from "./resampling.js";

type Ints = number | Shape;

interface Convolution {
  weight: Tensor;
  bias: Tensor | null;
  stride: Ints;
  padding: Ints | "same" | "valid";
  dilation: Ints;
  groups: number;
  /** Only a transposed convolution has it. */
  output_padding?: Ints;
}

/** @internal The margins before and after each axis. */
export function marginsOf({ weight, stride, padding, dilation }: Omit<Convolution, "bias">): [number, number][] {
  const rank = weight.ndim - 2;
  if (padding !== "same") return each(padding === "valid" ? 0 : padding, rank, 0, "padding").map((size) => [size, size]);
  check([stride].flat().every((step) => step === 1), () => 'The padding "same" needs a stride of 1.');
  return each(dilation, rank, 1, "dilation").map((gap, d) => {
    const half = (gap * (weight.shape[2 + d] - 1)) / 2;
    return [Math.floor(half), Math.ceil(half)];
  });
}

function convolved(x: Tensor, rank: number, given: Convolution): Tensor {
  const { weight, bias, groups } = given, transposed = given.output_padding !== undefined;
  const stride = each(given.stride, rank, 1, "stride"), dilation = each(given.dilation, rank, 1, "dilation");
  const extra = each(given.output_padding ?? 0, rank, 0, "output_padding");
  const [inputs, outputs] = transposed ? [weight.shape[0], weight.shape[1] * groups] : [weight.shape[1] * groups, weight.shape[0]];
  check(weight.ndim === x.ndim && weight.numel() > 0 && groups > 0 && weight.shape[0] % groups === 0 && inputs === x.shape[1], () =>
    `A weight of the shape [${weight.shape}] in ${groups} groups does not suit the input's [${x.shape}].`);
  check(!bias || equal(bias.shape, [outputs]), () => `The bias needs the shape [${outputs}], not [${bias?.shape}].`);
  if ([weight, bias ?? x].some((y) => y.dtype !== floats(x.dtype))) throw new TypeError(`The weight and the bias must be ${x.dtype} too.`);
  const margins = marginsOf(given), padding = margins.map(([before]) => before);
  if (margins.some(([before, after]) => before !== after))
    return convolved(pad(x, margins.toReversed().flatMap(([before, after]) => [0, after - before])), rank, { ...given, padding });
  const sizes = x.shape.slice(2).map((size, d) => {
    const span = (weight.shape[2 + d] - 1) * dilation[d] + 1 - 2 * padding[d];
    return transposed ? (size - 1) * stride[d] + span + extra[d] : Math.floor((size - span) / stride[d]) + 1;
  });
  check(sizes.every((size, d) => size > 0 && extra[d] < Math.max(stride[d], dilation[d])), () =>
    `The window [${weight.shape.slice(2)}] and its options do not fit the input's [${x.shape}].`);
  const out = Tensor.empty([x.shape[0], outputs, ...sizes], x.dtype), geometry = [stride, padding, dilation, groups, transposed];
  core().call("convolve", out, x, weight, bias, ...geometry);
  const slope = (ofWeight: boolean) => (g: Tensor, input: Tensor, filter: Tensor) => {
    const change = Tensor.empty((ofWeight ? filter : input).shape, g.dtype);
    core().call("convolve_backward", ofWeight ? null : change, ofWeight ? change : null, g, input, filter, ...geometry);
    return change;
  };
  return derived(out, [x, [x, weight], slope(false)], [weight, [x, weight], slope(true)], [bias, [], (g) => g.sum([0, ...range(rank, 2)])]);
}

const convolution = (rank: number) =>
  operator(`conv${rank}d`, `(input: Tensor, weight: Tensor, bias: Tensor = null, stride: Ints = 1, padding: Ints | 'same' | 'valid' = 0,
    dilation: Ints = 1, groups: int = 1) => Tensor`)((given) => batched(given.input, rank, (x) => convolved(x, rank, given)));

const transposedConvolution = (rank: number) =>
  operator(`conv_transpose${rank}d`, `(input: Tensor, weight: Tensor, bias: Tensor = null, stride: Ints = 1, padding: Ints = 0,
    output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1) => Tensor`)(
    (given) => batched(given.input, rank, (x) => convolved(x, rank, given)));

export const conv1d = convolution(1), conv2d = convolution(2), conv3d = convolution(3);
export const conv_transpose1d = transposedConvolution(1), conv_transpose2d = transposedConvolution(2);
