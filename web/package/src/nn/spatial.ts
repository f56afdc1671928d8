// Operators over (batch, channel, place...).
import { derived } from "../autograd.js";
import { core } from "../device.js";
import { full } from "../factories.js";
import { cat } from "../indexing.js";
import { floats } from "../reductions.js";
import { scoped } from "../scope.js";
import { check, checkedShape, equal, range, replaced } from "../shapes.js";
import type { Shape } from "../shapes.js";
import { Tensor } from "../tensor.js";

/** A number for each axis, or one for all. */
export type Each = number | Shape;

export interface ConvolutionOptions {
  stride?: Each;
  padding?: Each;
  dilation?: Each;
  groups?: number;
  output_padding?: Each;
}

/** @internal */
export function each(value: Each, rank: number, least: number, name: string): Shape {
  const all = typeof value === "number" ? range(rank).map(() => value) : value;
  check(all?.length === rank && all.every((x) => Number.isInteger(x) && x >= least), () =>
    `${name} must be ${rank} whole numbers from ${least}, or one for all, not ${JSON.stringify(value)}.`);
  return all;
}

function checkRank(x: Tensor, rank: number): void {
  check(x.ndim === rank + 2, () => `The input needs a batch, channels and ${rank} more dimensions, not the shape [${x.shape}].`);
}

const convolution = (rank: number, transposed: boolean) =>
  (x: Tensor, weight: Tensor, bias?: Tensor | null, options: ConvolutionOptions = {}): Tensor => {
    const stride = each(options.stride ?? 1, rank, 1, "stride"), padding = each(options.padding ?? 0, rank, 0, "padding");
    const dilation = each(options.dilation ?? 1, rank, 1, "dilation"), [groups] = each(options.groups ?? 1, 1, 1, "groups");
    const extra = each(options.output_padding ?? 0, rank, 0, "output_padding");
    checkRank(x, rank);
    const [inputs, outputs] = transposed ? [weight.shape[0], weight.shape[1] * groups] : [weight.shape[1] * groups, weight.shape[0]];
    check(weight.ndim === x.ndim && weight.numel() > 0 && weight.shape[0] % groups === 0 && inputs === x.shape[1], () =>
      `A weight of the shape [${weight.shape}] in ${groups} groups does not suit the input's [${x.shape}].`);
    check(!bias || equal(bias.shape, [outputs]), () => `The bias needs the shape [${outputs}], not [${bias?.shape}].`);
    if ([weight, bias ?? x].some((y) => y.dtype !== floats(x.dtype))) throw new TypeError(`The weight and the bias must be ${x.dtype} too.`);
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
  };

export const conv1d = convolution(1, false), conv2d = convolution(2, false), conv3d = convolution(3, false);
export const conv_transpose1d = convolution(1, true), conv_transpose2d = convolution(2, true);

export interface PoolingOptions {
  stride?: Each;
  padding?: Each;
}

/** The result's shape, and the windows. */
function windows(x: Tensor, kernel_size: Each, { stride = kernel_size, padding = 0 }: PoolingOptions): [Shape, Shape[]] {
  checkRank(x, 2);
  const all = [each(kernel_size, 2, 1, "kernel_size"), each(stride, 2, 1, "stride"), each(padding, 2, 0, "padding")];
  const sizes = range(2).map((d) => Math.floor((x.shape[2 + d] + 2 * all[2][d] - all[0][d]) / all[1][d]) + 1);
  check(sizes.every((size, d) => size > 0 && 2 * all[2][d] <= all[0][d]), () => `The window [${all[0]}] and its padding do not fit [${x.shape}].`);
  return [[x.shape[0], x.shape[1], ...sizes], all];
}

/** For an operator whose gradient is the same call the other way. */
function linear(operator: string, x: Tensor, shape: Shape, ...options: (number | boolean | Shape)[]): Tensor {
  const run = (source: Tensor, sizes: Shape, isGradient: boolean) => {
    const out = Tensor.empty(sizes, floats(source.dtype));
    core().call(operator, out, source, ...options, isGradient);
    return out;
  };
  const before = x.shape;
  return derived(run(x, shape, false), [x, [], (g) => run(g, before, true)]);
}

export function avg_pool2d(x: Tensor, kernel_size: Each, options: PoolingOptions = {}): Tensor {
  const [shape, all] = windows(x, kernel_size, options);
  return linear("average_pool", x, shape, ...all);
}

export function adaptive_avg_pool2d(x: Tensor, output_size: Each): Tensor {
  checkRank(x, 2);
  check(x.size(2) * x.size(3) > 0, () => "There are no places to average.");
  return linear("average_pool", x, [x.shape[0], x.shape[1], ...each(output_size, 2, 1, "output_size")], [], [], []);
}

export const max_pool2d = scoped((x: Tensor, kernel_size: Each, options: PoolingOptions = {}): Tensor => {
  const [shape, all] = windows(x, kernel_size, options), before = x.shape;
  const out = Tensor.empty(shape, floats(x.dtype)), indices = Tensor.empty(shape, "int64");
  core().call("max_pool", out, indices, x, ...all);
  const slope = (g: Tensor, places: Tensor) => {
    const change = Tensor.empty(before, g.dtype);
    core().call("max_pool_backward", change, g, places, ...all);
    return change;
  };
  return derived(out, [x, [indices], slope]);
});

// ops::Filter
const FILTERS = { nearest: 0, linear: 2, bilinear: 2, bicubic: 3 };

export interface InterpolationOptions {
  size?: Each;
  scale_factor?: number;
  mode?: keyof typeof FILTERS;
  align_corners?: boolean;
}

export function interpolate(x: Tensor, options: InterpolationOptions): Tensor {
  const { size, scale_factor, mode = "nearest", align_corners = false } = options, inputs = x.shape.slice(2);
  check(Object.hasOwn(FILTERS, mode) && (size === undefined) !== (scale_factor === undefined), () =>
    `interpolate needs a size or a scale_factor, and a mode among ${Object.keys(FILTERS)}.`);
  check(inputs.length >= 1 && inputs.length <= 3 && !inputs.includes(0), () => `The shape [${x.shape}] has no places to resize.`);
  const outputs = each(size ?? inputs.map((count) => Math.floor(count * scale_factor!)), inputs.length, 1, "size");
  const ratios = inputs.map((count, d) =>
    Math.fround(align_corners ? (count - 1) / (outputs[d] - 1 || Infinity) : scale_factor ? 1 / scale_factor : count / outputs[d]));
  return linear("resize", x, [x.shape[0], x.shape[1], ...outputs], FILTERS[mode], ratios, align_corners);
}

/** With a constant. The margins come in pairs, from the last axis on. */
export const pad = scoped((x: Tensor, margins: Shape, { value = 0 }: { value?: number } = {}): Tensor => {
  check(checkedShape(margins).length % 2 === 0 && margins.length <= 2 * x.ndim, () => `[${margins}] are no margins for [${x.shape}].`);
  return range(margins.length / 2).reduce((inner, d) => {
    const axis = x.ndim - 1 - d, margin = (size: number) => full(replaced(inner.shape, axis, size), value, { dtype: x.dtype });
    return cat([margin(margins[2 * d]), inner, margin(margins[2 * d + 1])], axis);
  }, x.positive());
});
