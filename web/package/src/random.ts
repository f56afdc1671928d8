import { no_grad } from "./autograd.js";
import { core } from "./device.js";
import { isFloating } from "./dtypes.js";
import { made } from "./factories.js";
import type { Options } from "./factories.js";
import { scoped } from "./scope.js";
import { check, replaced } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Tensor } from "./tensor.js";

const STREAM_STEP = 4;
let seed = Math.floor(Math.random() * 2 ** 53), offset = 0;

/** The draws that follow are those of the anygpu device in PyTorch after the same seed. */
export function manual_seed(value: number): void {
  check(Number.isSafeInteger(value) && value >= 0, () => `A seed is a whole number from 0, not ${value}.`);
  [seed, offset] = [value, 0];
}

/** @internal */
export const nextStream = (): number[] => [seed, (offset += STREAM_STEP) - STREAM_STEP];

function floats(out: Tensor): Tensor {
  if (!isFloating(out.dtype)) throw new TypeError(`These random numbers are floats, not ${out.dtype}.`);
  return out;
}

/** @internal */
export function uniform(shape: Shape, from: number, to: number, options: Options = {}): Tensor {
  const [low, high] = [from, to].map((value) => ({ value, dtype: "float32" as const }));
  return made(shape, options, (out) => core().call("uniform", floats(out), nextStream(), low, high));
}

export const rand = (shape: Shape, options: Options = {}): Tensor => uniform(shape, 0, 1, options);
export const randn = (shape: Shape, options: Options = {}): Tensor =>
  made(shape, options, (out) => core().call("normal", floats(out), nextStream(), 0, 1));
export const rand_like = (x: Tensor, options: Options = {}): Tensor => rand(x.shape, { dtype: x.dtype, ...options });
export const randn_like = (x: Tensor, options: Options = {}): Tensor => randn(x.shape, { dtype: x.dtype, ...options });

export function randint(low: number, high: number, shape: Shape, options: Options = {}): Tensor {
  check([low, high].every(Number.isSafeInteger) && low < high, () => `There are no integers from ${low} to below ${high}.`);
  return made(shape, options, (out) => core().call("integers", out, nextStream(), high - low, low), "int64");
}

export const randperm = scoped((count: number): Tensor => randint(0, 2 ** 52, [count]).argsort());

/** Draws classes by the weights along the last axis. */
export const multinomial = scoped((weights: Tensor, count: number, replacement: boolean = false): Tensor =>
  no_grad(() => {
    check(count >= 1 && (replacement || count <= weights.size(-1)), () => `${count} of ${weights.size(-1)} classes cannot be drawn.`);
    const totals = floats(weights).float().cumsum(-1), total = totals.select(-1, -1);
    core().call("assert_weights", weights.ge(0).all().logical_and(total.gt(0).logical_and(total.isfinite()).all()));
    // The first classes to arrive, after waits that are exponential.
    if (!replacement && count > 1) return weights.float().div(rand(weights.shape).log().neg()).topk(count).indices;
    const out = Tensor.empty(replaced(weights.shape, weights.ndim - 1, count), "int64");
    core().call("classes", out, nextStream(), totals);
    return out;
  }),
);
