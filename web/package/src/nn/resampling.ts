// Pooling, interpolation and padding, over (batch, channel, place...).
import { cat } from "../arranging.js";
import { derived } from "../autograd.js";
import type { Named } from "../core.js";
import { core } from "../device.js";
import { floats } from "../dtypes.js";
import { operator } from "../operator.js";
import { check, each, range, replaced } from "../shapes.js";
import type { Shape } from "../shapes.js";
import { Tensor } from "../tensor.js";

type Ints = number | Shape;

/** @internal An input without a batch gets one for the while. */
export function batched(x: Tensor, rank: number, compute: (x: Tensor) => Tensor): Tensor {
  if (x.ndim === rank + 1) return compute(x.unsqueeze(0)).squeeze(0);
  check(x.ndim === rank + 2, () => `The input needs a batch, channels and ${rank} more dimensions, not the shape [${x.shape}].`);
  return compute(x);
}

/** Pooling has kernels for images, so a sequence becomes an image of one row. */
const asImages = (input: Tensor, rank: number, pool: (images: Tensor) => Tensor): Tensor =>
  batched(input, rank, (x) => (rank === 1 ? pool(x.unsqueeze(2)).squeeze(2) : pool(x)));
const inImages = (value: Ints, rank: number, least: number, name: string): Shape => [least, ...each(value, rank, least, name)].slice(-2);

interface Pooling {
  kernel_size: Ints;
  stride: Ints | null;
  padding: Ints;
  dilation?: Ints;
  ceil_mode: boolean;
}

/** The result's shape, and the windows' sizes, strides, paddings and dilations. */
function windows(x: Tensor, rank: number, given: Pooling): [Shape, Shape[]] {
  const kernel = inImages(given.kernel_size, rank, 1, "kernel_size"), stride = inImages(given.stride ?? given.kernel_size, rank, 1, "stride");
  const padding = inImages(given.padding, rank, 0, "padding"), dilation = inImages(given.dilation ?? 1, rank, 1, "dilation");
  const sizes = x.shape.slice(2).map((size, d) => {
    const steps = (size + 2 * padding[d] - (kernel[d] - 1) * dilation[d] - 1) / stride[d];
    // The last window must start before the padding.
    return given.ceil_mode && Math.ceil(steps) * stride[d] < size + padding[d] ? Math.ceil(steps) + 1 : Math.floor(steps) + 1;
  });
  check(sizes.every((size, d) => size > 0 && 2 * padding[d] <= kernel[d]), () =>
    `The window [${kernel}] and its padding do not fit [${x.shape}].`);
  return [[x.shape[0], x.shape[1], ...sizes], [kernel, stride, padding, dilation]];
}

/** For an operator whose gradient is the same call the other way. */
function linear(name: string, x: Tensor, shape: Shape, ...options: (number | boolean | Named | Shape)[]): Tensor {
  const run = (source: Tensor, sizes: Shape, isGradient: boolean) => {
    const out = Tensor.empty(sizes, floats(source.dtype));
    core().call(name, out, source, ...options, isGradient);
    return out;
  };
  const before = x.shape;
  return derived(run(x, shape, false), [x, [], (g) => run(g, before, true)]);
}

/** @internal */
export const WINDOW = "kernel_size: Ints, stride: Ints = null, padding: Ints = 0";
/** @internal */
export const AVERAGE = `${WINDOW}, ceil_mode: boolean = false, count_include_pad: boolean = true` as const;

const averaged = (rank: number, given: Pooling & { input: Tensor; count_include_pad: boolean; divisor_override?: number | null }): Tensor =>
  asImages(given.input, rank, (x) => {
    const [shape, all] = windows(x, rank, given);
    check(given.divisor_override !== 0, () => "divisor_override cannot be 0.");
    return linear("average_pool", x, shape, ...all, given.count_include_pad, given.divisor_override ?? 0);
  });

export const avg_pool1d = operator("avg_pool1d", `(input: Tensor, ${AVERAGE}) => Tensor`)((given) => averaged(1, given));
export const avg_pool2d = operator("avg_pool2d", `(input: Tensor, ${AVERAGE}, divisor_override: int = null) => Tensor`)(
  (given) => averaged(2, given));

const adaptivePooling = (rank: number) =>
  operator(`adaptive_avg_pool${rank}d`, "(input: Tensor, output_size: Ints) => Tensor")(({ input, output_size }) =>
    asImages(input, rank, (x) => {
      check(x.size(2) * x.size(3) > 0, () => "There are no places to average.");
      return linear("average_pool", x, [x.shape[0], x.shape[1], ...inImages(output_size, rank, 1, "output_size")], [], [], [], [], true, 0);
    }));
export const adaptive_avg_pool1d = adaptivePooling(1), adaptive_avg_pool2d = adaptivePooling(2);

const maxPooling = (rank: number) =>
  operator(`max_pool${rank}d`, `(input: Tensor, ${WINDOW}, dilation: Ints = 1, ceil_mode: boolean = false, return_indices = false) => Tensor`)(
    (given) =>
      asImages(given.input, rank, (x) => {
        const [shape, all] = windows(x, rank, given), before = x.shape;
        const out = Tensor.empty(shape, floats(x.dtype)), indices = Tensor.empty(shape, "int64");
        core().call("max_pool", out, indices, x, ...all);
        const slope = (g: Tensor, places: Tensor) => {
          const change = Tensor.empty(before, g.dtype);
          core().call("max_pool_backward", change, g, places, ...all);
          return change;
        };
        return derived(out, [x, [indices], slope]);
      }));
export const max_pool1d = maxPooling(1), max_pool2d = maxPooling(2);

const FILTERS = {
  nearest: "Filter::Nearest", "nearest-exact": "Filter::NearestExact", linear: "Filter::Linear", bilinear: "Filter::Linear",
  trilinear: "Filter::Linear", bicubic: "Filter::Cubic",
} as const;
const SMOOTH_FILTERS = { bilinear: "Filter::SmoothLinear", bicubic: "Filter::SmoothCubic" } as const;
const RANKS: Record<string, number | undefined> = { linear: 1, bilinear: 2, bicubic: 2, trilinear: 3 };

/** @internal */
export const RESIZING = `size: Ints = null, scale_factor: number | number[] = null,
  mode: 'nearest' | 'nearest-exact' | 'linear' | 'bilinear' | 'bicubic' | 'trilinear' | 'area' = 'nearest',
  align_corners: boolean = null, recompute_scale_factor: boolean = null`;

export const interpolate = operator("interpolate", `(input: Tensor, ${RESIZING}, antialias: boolean = false) => Tensor`)(
  ({ input: x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias }) => {
    const inputs = x.shape.slice(2), rank = inputs.length;
    check((size === null) !== (scale_factor === null), () => "interpolate needs either a size or a scale_factor.");
    check(rank >= 1 && rank <= 3 && !inputs.includes(0), () => `The shape [${x.shape}] has no places to resize.`);
    check(rank === (RANKS[mode] ?? rank), () =>
      `The mode "${mode}" needs a batch, channels and ${RANKS[mode]} more dimensions, not the shape [${x.shape}].`);
    check(!align_corners || /linear|cubic/.test(mode), () => `The mode "${mode}" cannot align corners.`);
    const factors = scale_factor === null ? null : each(scale_factor, rank, 0, "scale_factor");
    const outputs = each(size ?? inputs.map((count, d) => Math.floor(count * factors![d])), rank, 1, "size");
    check(!antialias || Object.hasOwn(SMOOTH_FILTERS, mode), () => `antialias needs the mode "bilinear" or "bicubic", not "${mode}".`);
    if (mode === "area") return (rank === 1 ? adaptive_avg_pool1d : adaptive_avg_pool2d)(x, outputs);
    const ratios = inputs.map((count, d) => {
      if (align_corners) return (count - 1) / (outputs[d] - 1 || Infinity);
      return factors && !recompute_scale_factor ? 1 / factors[d] : count / outputs[d];
    });
    const filter = antialias ? SMOOTH_FILTERS[mode as keyof typeof SMOOTH_FILTERS] : FILTERS[mode];
    return linear("resize", x, [x.shape[0], x.shape[1], ...outputs], filter, ratios.map(Math.fround), align_corners ?? false);
  });

/** What lies before and after an axis. */
function marginsAround(x: Tensor, axis: number, before: number, after: number, mode: string, value: number): Tensor[] {
  const size = x.shape[axis], margin = (count: number) => replaced(x.shape, axis, count);
  if (mode === "constant") return [before, after].map((count) => x.new_full(margin(count), value));
  const most = mode === "reflect" ? size - 1 : mode === "circular" ? size : Infinity;
  check(size > 0 && Math.max(before, after) <= most, () => `A dimension of size ${size} is too short for the mode "${mode}" and its margins.`);
  if (mode === "reflect") return [x.narrow(axis, 1, before).flip(axis), x.narrow(axis, size - 1 - after, after).flip(axis)];
  if (mode === "circular") return [x.narrow(axis, size - before, before), x.narrow(axis, 0, after)];
  return [x.narrow(axis, 0, 1).expand(margin(before)), x.narrow(axis, -1, 1).expand(margin(after))];
}

/** The margins come in pairs, from the last dimension on. A negative one cuts. */
export const pad = operator("pad", `(input: Tensor, pad: int[], mode: 'constant' | 'reflect' | 'replicate' | 'circular' = 'constant',
  value: number = null) => Tensor`)(({ input, pad: margins, mode, value }) => {
  check(margins.length % 2 === 0 && margins.length <= 2 * input.ndim, () => `[${margins}] are no margins for [${input.shape}].`);
  check(mode === "constant" || !value, () => `The mode "${mode}" takes no value.`);
  return range(margins.length / 2).reduce((x, d) => {
    const axis = x.ndim - 1 - d, [before, after] = margins.slice(2 * d), size = x.shape[axis];
    const kept = x.narrow(axis, Math.max(-before, 0), size + Math.min(before, 0) + Math.min(after, 0));
    // As in PyTorch, only the circular mode takes its margins from what is left after the cut.
    const [first, last] = marginsAround(mode === "circular" ? kept : x, axis, Math.max(before, 0), Math.max(after, 0), mode, value ?? 0);
    return cat([first, kept, last], axis);
  }, margins.length > 0 ? input : input.clone());
});

export const pixel_shuffle = operator("pixel_shuffle", "(input: Tensor, upscale_factor: int) => Tensor")(({ input, upscale_factor: factor }) =>
  input.unflatten(-3, [-1, factor, factor]).movedim([-4, -3], [-3, -1]).clone().flatten(-4, -3).flatten(-2));
