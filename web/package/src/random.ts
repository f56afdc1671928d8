import { no_grad } from "./autograd.js";
import { core } from "./device.js";
import { isFloating } from "./dtypes.js";
import { OPTIONS, made } from "./factories.js";
import type { Options } from "./factories.js";
import { declared, operator, overloaded } from "./operator.js";
import { check, replaced } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Tensor } from "./tensor.js";

const STREAM_STEP = 4;
const generator = { seed: Math.floor(Math.random() * 2 ** 53), offset: 0 };

/** The draws that follow are those of the anygpu device in PyTorch after the same seed. */
export const manual_seed = declared("manual_seed", "(seed: int) => void")(({ seed }) => {
  check(Number.isSafeInteger(seed) && seed >= 0, () => `A seed is a whole number from 0, not ${seed}.`);
  Object.assign(generator, { seed, offset: 0 });
});

/** Two numbers, from which `set_rng_state` goes on with the same draws. */
export const get_rng_state = declared("get_rng_state", "() => int[]")(() => [generator.seed, generator.offset]);
export const set_rng_state = declared("set_rng_state", "(new_state: int[]) => void")(({ new_state }) => {
  check(new_state.length === 2 && new_state.every((x) => x >= 0), () => `[${new_state}] is no result of get_rng_state.`);
  [generator.seed, generator.offset] = new_state;
});

/** @internal */
export const nextStream = (): number[] => [generator.seed, (generator.offset += STREAM_STEP) - STREAM_STEP];

function floats(out: Tensor): Tensor {
  if (!isFloating(out.dtype)) throw new TypeError(`These random numbers are floats, not ${out.dtype}.`);
  return out;
}

/** @internal */
export function uniform(shape: Shape, from: number, to: number, options: Options = {}): Tensor {
  check(from <= to, () => `There are no numbers from ${from} to ${to}.`);
  const [low, high] = [from, to].map((value) => ({ value, dtype: "float32" as const }));
  return made(shape, options, (out) => core().call("uniform", floats(out), nextStream(), low, high));
}

/** @internal */
export function normal(shape: Shape, mean: number, std: number, options: Options = {}): Tensor {
  check(std >= 0, () => `A standard deviation is a number from 0, not ${std}.`);
  return made(shape, options, (out) => core().call("normal", floats(out), nextStream(), mean, std));
}

function integers(shape: Shape, low: number, high: number, options: Options): Tensor {
  check([low, high].every(Number.isSafeInteger) && low < high, () => `There are no integers from ${low} to below ${high}.`);
  return made(shape, options, (out) => core().call("integers", out, nextStream(), high - low, low), "int64");
}

export const rand = operator("rand", `(...size: int[], ${OPTIONS}) => Tensor`)(({ size, ...options }) => uniform(size, 0, 1, options));
export const randn = operator("randn", `(...size: int[], ${OPTIONS}) => Tensor`)(({ size, ...options }) => normal(size, 0, 1, options));
export const rand_like = operator("rand_like", `(input: Tensor, ${OPTIONS}) => Tensor`)(({ input, dtype, requires_grad }) =>
  rand(input.shape, { dtype: dtype ?? input.dtype, requires_grad }));
export const randn_like = operator("randn_like", `(input: Tensor, ${OPTIONS}) => Tensor`)(({ input, dtype, requires_grad }) =>
  randn(input.shape, { dtype: dtype ?? input.dtype, requires_grad }));

export const randint = overloaded(
  operator("randint", `(low: int, high: int, size: int[], ${OPTIONS}) => Tensor`)(({ low, high, size, ...options }) =>
    integers(size, low, high, options)),
  operator("randint", `(high: int, size: int[], ${OPTIONS}) => Tensor`)(({ high, size, ...options }) => integers(size, 0, high, options)),
);

export const randperm = operator("randperm", "(n: int, *, dtype: DType = null) => Tensor")(({ n, dtype }) =>
  randint(2 ** 52, [n]).argsort().to(dtype ?? "int64"));

/** Draws ones and zeros, by the chances in `input`. */
export const bernoulli = operator("bernoulli", "(input: Tensor) => Tensor")(({ input }) => rand(input.shape).lt(floats(input)).to(input.dtype));

/** Draws classes by the weights along the last axis. */
export const multinomial = operator("multinomial", "(input: Tensor, num_samples: int, replacement: boolean = false) => Tensor")(
  ({ input: weights, num_samples: count, replacement }) =>
    no_grad(() => {
      check(count >= 1 && (replacement || count <= weights.size(-1)), () => `${count} of ${weights.size(-1)} classes cannot be drawn.`);
      const totals = floats(weights).float().cumsum(-1), total = totals.select(-1, -1);
      core().call("assert_weights", weights.ge(0).all().logical_and(total.gt(0).logical_and(total.isfinite()).all()));
      // The first classes to arrive, after waits that are exponential.
      if (!replacement && count > 1) return weights.float().div(rand(weights.shape).log().neg()).topk(count).indices;
      const out = Tensor.empty(replaced(weights.shape, weights.ndim - 1, count), "int64");
      core().call("classes", out, nextStream(), totals);
      return out;
    }));
