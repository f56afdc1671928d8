import { derived } from "./autograd.js";
import type { Rule } from "./autograd.js";
import { core } from "./device.js";
import { DTYPES, floats, isFloating, resultType } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { full, zeros_like } from "./factories.js";
import { operator } from "./operator.js";
import { broadcast, check } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Tensor } from "./tensor.js";
import type { Operand } from "./tensor.js";

const isNumber = (x: Operand): x is number | boolean => typeof x !== "object";
const shapeOf = (operands: Operand[]): Shape => operands.reduce<Shape>((shape, x) => (isNumber(x) ? shape : broadcast(shape, x.shape)), []);
const argument = (x: Operand, dtype: DType) => (isNumber(x) ? { value: Number(x), dtype } : x);
const floating = (dtype: DType): DType => (isFloating(dtype) ? dtype : "float32");
const kept = (dtype: DType): DType => dtype;

function numeric(dtype: DType): DType {
  if (dtype === "bool") throw new TypeError("This operator takes no bool; use logical_not or logical_xor.");
  return dtype;
}

function integral(dtype: DType): DType {
  if (isFloating(dtype)) throw new TypeError(`This operator takes integers and bool, not ${dtype}.`);
  return dtype;
}

/** Each operand is cast to its element of `dtypes`. */
function mapped(name: string, operands: Operand[], dtypes: DType[], result: DType): Tensor {
  const out = Tensor.empty(shapeOf(operands), result);
  core().call("pointwise", core().formulas[name], out, operands.map((x, i) => argument(x, dtypes[i])), dtypes.map((dtype) => DTYPES[dtype].code));
  return out;
}

/** @internal One of the formulas of src/web/formulas.cpp. `types` turns the promoted dtype into that to compute in. */
export function formula(name: string, operands: Operand[], types: (dtype: DType) => DType = floating, result?: DType): Tensor {
  const dtype = types(resultType(operands));
  return mapped(name, operands, operands.map(() => dtype), result ?? dtype);
}

/** As on the CPU, a single number that scales 16-bit floats is not rounded to them first. */
function scaling(name: string, a: Operand, b: Operand, types = floating): Tensor {
  const dtype = types(resultType([a, b])), isExact = isFloating(dtype) && (isNumber(b) || b.ndim === 0);
  return mapped(name, [a, b], [dtype, isExact ? "float32" : dtype], dtype);
}

/** @internal A new tensor without axes. */
export function scalarOf(value: Operand, dtype: DType): Tensor {
  if (isNumber(value)) return full([], value, { dtype });
  check(value.ndim === 0, () => `The value must be a number or a tensor without dimensions, not ${value}.`);
  return value.to(dtype, { copy: true });
}

type Unary = ReturnType<typeof unary>;
type Binary = ReturnType<typeof binary>;

const unary = (name: string, compute: (x: Tensor) => Tensor) => operator(name, "(input: Tensor) => Tensor")(({ input }) => compute(input));
const binary = (name: string, compute: (a: Operand, b: Operand) => Tensor) =>
  operator(name, "(input: Operand, other: Operand) => Tensor")(({ input, other }) => compute(input, other));

/** The gradient is found from the input, or from the result. */
const ofInput = (name: string, slope: (g: Tensor, x: Tensor) => Tensor, types = floating): Unary =>
  unary(name, (x) => derived(formula(name, [x], types), [x, [x], slope]));
const ofResult = (name: string, slope: (g: Tensor, y: Tensor) => Tensor): Unary =>
  unary(name, (x) => {
    const y = formula(name, [x]);
    return derived(y, [x, [y], slope]);
  });
const stepped = (result: Tensor, ...inputs: Operand[]): Tensor => derived(result, ...inputs.map((x): Rule => [x, [], (g) => zeros_like(g)]));
const flat = (name: string): Unary => unary(name, (x) => stepped(formula(name, [x], kept), x));
const test = (name: string): Unary => unary(name, (x) => formula(name, [x], kept, "bool"));
const comparison = (name: string): Binary => binary(name, (a, b) => formula(name, [a, b], kept, "bool"));
const bitwise = (name: string): Binary => binary(name, (a, b) => formula(name, [a, b], integral));

export const neg = unary("neg", (x) => derived(formula("neg", [x], numeric), [x, [], (g) => g.neg()]));
export const abs = ofInput("abs", (g, x) => g.mul(x.sign()), numeric);
export const square = ofInput("square", (g, x) => g.mul(x.mul(2)), (dtype) => (dtype === "bool" ? "int64" : dtype));
export const frac = unary("frac", (x) => derived(formula("frac", [x]), [x, [], (g) => g]));
export const sign = flat("sign"), floor = flat("floor"), ceil = flat("ceil"), trunc = flat("trunc");
export const reciprocal = ofResult("reciprocal", (g, y) => g.neg().mul(y.square()));
export const sqrt = ofResult("sqrt", (g, y) => g.div(y.mul(2)));
export const rsqrt = ofResult("rsqrt", (g, y) => g.mul(-0.5).mul(y.pow(3)));
export const exp = ofResult("exp", (g, y) => g.mul(y));
export const exp2 = ofResult("exp2", (g, y) => g.mul(y).mul(Math.LN2));
export const expm1 = ofResult("expm1", (g, y) => g.mul(y.add(1)));
export const log = ofInput("log", (g, x) => g.div(x));
export const log2 = ofInput("log2", (g, x) => g.div(x.mul(Math.LN2)));
export const log10 = ofInput("log10", (g, x) => g.div(x.mul(Math.LN10)));
export const log1p = ofInput("log1p", (g, x) => g.div(x.add(1)));
export const sin = ofInput("sin", (g, x) => g.mul(x.cos()));
export const cos = ofInput("cos", (g, x) => g.mul(x.sin().neg()));
export const tan = ofResult("tan", (g, y) => g.mul(y.square().add(1)));
export const asin = ofInput("asin", (g, x) => g.mul(sub(1, x.square()).rsqrt()));
export const acos = ofInput("acos", (g, x) => g.mul(sub(1, x.square()).rsqrt().neg()));
export const atan = ofInput("atan", (g, x) => g.div(x.square().add(1)));
export const sinh = ofInput("sinh", (g, x) => g.mul(x.cosh()));
export const cosh = ofInput("cosh", (g, x) => g.mul(x.sinh()));
export const tanh = ofResult("tanh", (g, y) => formula("tanh_backward", [g, y]));
export const asinh = ofInput("asinh", (g, x) => g.mul(x.square().add(1).rsqrt()));
export const acosh = ofInput("acosh", (g, x) => g.mul(x.square().sub(1).rsqrt()));
export const atanh = ofInput("atanh", (g, x) => g.div(sub(1, x.square())));
export const sinc = ofInput("sinc", (g, x) => where(x.eq(0), 0, g.mul(x.mul(Math.PI).cos().sub(x.sinc()).div(x))));
export const erf = ofInput("erf", (g, x) => x.square().neg().exp().mul(2 / Math.sqrt(Math.PI)).mul(g));
export const sigmoid = ofResult("sigmoid", (g, y) => formula("sigmoid_backward", [g, y]));
export const deg2rad = unary("deg2rad", (x) => mul(x, Math.PI / 180));
export const rad2deg = unary("rad2deg", (x) => mul(x, 180 / Math.PI));

export const round = operator("round", "(input: Tensor, *, decimals: int = 0) => Tensor")(({ input, decimals }) => {
  if (decimals === 0) return stepped(formula("round", [input], kept), input);
  const name = decimals > 0 ? "round_finer" : "round_coarser";
  return stepped(mapped(name, [input, 10 ** Math.abs(decimals)], [floats(input.dtype), "float32"], input.dtype), input);
});

export const relu = unary("relu", (x) => {
  const y = formula("maximum", [x, 0], numeric);
  return derived(y, [x, [y], (g, result: Tensor) => formula("threshold_backward", [result, g, 0])]);
});

export const isnan = test("isnan"), isinf = test("isinf"), isfinite = test("isfinite"), logical_not = test("logical_not");
export const eq = comparison("eq"), ne = comparison("ne"), lt = comparison("lt"), le = comparison("le");
export const gt = comparison("gt"), ge = comparison("ge"), logical_and = comparison("logical_and");
export const logical_or = comparison("logical_or"), logical_xor = comparison("logical_xor");
export const bitwise_and = bitwise("bitwise_and"), bitwise_or = bitwise("bitwise_or"), bitwise_xor = bitwise("bitwise_xor");
export const bitwise_not = unary("bitwise_not", (x) => (x.dtype === "bool" ? logical_not(x) : formula("bitwise_not", [x], integral)));

type Slope = (g: Tensor, a: Operand, b: Operand) => Tensor;
/** For gradients that need both inputs. */
const ofBoth = (name: string, first: Slope, second: Slope, types = floating): Binary =>
  binary(name, (a, b) => derived(formula(name, [a, b], types), [a, [a, b], first], [b, [a, b], second]));
const symmetric = (name: string, slope: Slope, types = floating): Binary => ofBoth(name, slope, (g, a, b) => slope(g, b, a), types);
const scaled = (b: Operand, alpha: number): Operand => (alpha === 1 ? b : isNumber(b) ? Number(b) * alpha : mul(b, alpha));
const times = (g: Tensor, factor: Operand): Tensor => mul(g, factor);

const SUM = "(input: Operand, other: Operand, *, alpha: number = 1) => Tensor";
export const add = operator("add", SUM)(({ input, other, alpha }) => {
  const term = scaled(other, alpha);
  return derived(formula("add", [input, term], kept), [input, [], (g) => g], [term, [], (g) => g]);
});

export const sub = operator("sub", SUM)(({ input, other, alpha }) => {
  const term = scaled(other, alpha);
  return derived(formula("sub", [input, term], numeric), [input, [], (g) => g], [term, [], (g) => g.neg()]);
});

export const mul = binary("mul", (a, b) => derived(scaling("mul", a, b, kept), [a, [b], times], [b, [a], times]));

function quotient(a: Operand, b: Operand, givesRest: boolean): Tensor {
  const shape = shapeOf([a, b]), dtype = numeric(resultType([a, b]));
  if (isFloating(dtype)) return givesRest ? formula("remainder", [a, b]) : scaling("floor_divide", a, b);
  const out = Tensor.empty(shape, dtype);
  core().call("divide_integers", out, argument(a, dtype), argument(b, dtype), givesRest);
  return out;
}

/** Where flooring integers went down, away from zero. */
const roundsDown = (a: Operand, b: Operand): Tensor => quotient(a, b, true).ne(0).logical_and(lt(a, 0).ne(lt(b, 0)));

function truncated(a: Operand, b: Operand): Tensor {
  return isFloating(resultType([a, b])) ? formula("trunc", [scaling("div", a, b)]) : quotient(a, b, false).add(roundsDown(a, b));
}

export const div = operator("div", "(input: Operand, other: Operand, *, rounding_mode: 'trunc' | 'floor' = null) => Tensor")(
  ({ input: a, other: b, rounding_mode }) => {
    if (rounding_mode) return stepped(rounding_mode === "floor" ? quotient(a, b, false) : truncated(a, b), a, b);
    const ofDivisor: Slope = (g, x, y) => g.neg().mul(div(x, y).div(y));
    return derived(scaling("div", a, b), [a, [b], (g, y: Operand) => div(g, y)], [b, [a, b], ofDivisor]);
  });

export const floor_divide = binary("floor_divide", (a, b) => quotient(a, b, false));
export const remainder = binary("remainder", (a, b) =>
  derived(quotient(a, b, true), [a, [], (g) => g], [b, [a, b], (g, x: Operand, y: Operand) => g.neg().mul(floor_divide(x, y))]));
export const fmod = binary("fmod", (a, b) => {
  if (!isFloating(resultType([a, b]))) return sub(a, truncated(a, b).mul(b));
  return derived(formula("fmod", [a, b]), [a, [], (g) => g], [b, [a, b], (g, x: Operand, y: Operand) => g.neg().mul(truncated(x, y))]);
});

// The exponents that PyTorch treats apart, with their own special values.
const POWERS = new Map([[2, "square"], [3, "cube"], [0.5, "sqrt"], [-0.5, "rsqrt"], [-1, "reciprocal"]]);

export const pow = operator("pow", "(input: Operand, exponent: Operand) => Tensor")(({ input: base, exponent }) => {
  const dtype = resultType([base, exponent]), special = isFloating(dtype) && POWERS.get(exponent as number);
  if (!isFloating(dtype) && typeof exponent === "number" && exponent < 0) throw new RangeError("Integers have no negative powers.");
  const ofBase: Slope = (g, x, n) =>
    isNumber(n) ? (n ? g.mul(pow(x, Number(n) - 1).mul(n)) : zeros_like(g)) : g.mul(where(n.eq(0), 0, n.mul(pow(x, n.sub(1)))));
  const ofExponent: Slope = (g, x, n) =>
    g.mul(where(eq(x, 0).logical_and(ge(n, 0)), 0, pow(x, n).mul(isNumber(x) ? Math.log(Number(x)) : x.log())));
  const result = special ? formula(special, [base]) : formula("pow", [base, exponent], numeric);
  return derived(result, [base, [base, exponent], ofBase], [exponent, [base, exponent], ofExponent]);
});

const squares = (a: Operand, b: Operand): Tensor => mul(a, a).add(mul(b, b));
export const atan2 = ofBoth("atan2", (g, a, b) => g.mul(b).div(squares(a, b)), (g, a, b) => g.neg().mul(a).div(squares(a, b)));
export const hypot = symmetric("hypot", (g, a, b) => g.mul(div(a, hypot(a, b))));
export const copysign = ofBoth("copysign", (g, a, b) => g.mul(where(eq(a, 0), 0, copysign(a, b).div(a))), (g) => zeros_like(g));
export const xlogy = ofBoth("xlogy", (g, a, b) => where(eq(a, 0).logical_and(le(b, 0)), 0, xlogy(g, b)), (g, a, b) => g.mul(a).div(b));
export const logaddexp = symmetric("logaddexp", (g, a, b) => g.div(sub(b, a).exp().add(1)));
export const logaddexp2 = symmetric("logaddexp2", (g, a, b) => g.div(sub(b, a).exp2().add(1)));
export const maximum = symmetric("maximum", (g, a, b) => where(lt(a, b), 0, where(eq(a, b), g.mul(0.5), g)), kept);
export const minimum = symmetric("minimum", (g, a, b) => where(gt(a, b), 0, where(eq(a, b), g.mul(0.5), g)), kept);
export const ldexp = binary("ldexp", (a, b) => mul(a, isNumber(b) ? 2 ** Number(b) : exp2(b)));

const FUSED = "(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: number = 1) => Tensor";
export const addcmul = operator("addcmul", FUSED)(({ input, tensor1, tensor2, value }) => input.add(mul(scaled(tensor1, value), tensor2)));
export const addcdiv = operator("addcdiv", FUSED)(({ input, tensor1, tensor2, value }) => input.add(div(scaled(tensor1, value), tensor2)));

export const lerp = operator("lerp", "(input: Tensor, end: Operand, weight: Operand) => Tensor")(({ input, end, weight }) =>
  derived(
    formula("lerp", [input, end, weight]),
    [input, [weight], (g, w: Operand) => g.mul(isNumber(w) ? 1 - Number(w) : sub(1, w))],
    [end, [weight], times],
    [weight, [input, end], (g, a: Tensor, b: Operand) => g.mul(sub(b, a))],
  ));

const clamping = (name: string) =>
  operator(name, "(input: Tensor, min: Operand = null, max: Operand = null) => Tensor")(({ input, min, max }) => {
    if (min === null && max === null) throw new TypeError(`${name} needs a min or a max.`);
    const above = min === null ? input : formula("maximum", [input, min], kept);
    const result = max === null ? above : formula("minimum", [above, max], kept), saved = [input, min ?? -Infinity, max ?? Infinity];
    // As from PyTorch 2.14, an element on a bound shares the gradient with a tensor, and gets none beside a number.
    if (!(min instanceof Tensor || max instanceof Tensor))
      return derived(result, [input, saved, (g, x: Tensor, low: number, high: number) => where(x.gt(low).logical_and(x.lt(high)), g, 0)]);
    const share = (wins: (x: Tensor, low: Operand, high: Operand) => Tensor) => (g: Tensor, x: Tensor, low: Operand, high: Operand) =>
      where(wins(x, low, high), where(x.eq(low).logical_or(x.eq(high)).logical_and(lt(low, high)), g.mul(0.5), g), 0);
    return derived(
      result,
      [input, saved, share((x, low, high) => x.lt(low).logical_or(x.gt(high)).logical_not())],
      [min, saved, share((x, low, high) => where(lt(low, high), x.le(low), eq(low, high).logical_and(x.lt(low))))],
      [max, saved, share((x, low, high) => where(lt(low, high), x.ge(high), gt(low, high).logical_or(x.gt(high))))],
    );
  });
export const clamp = clamping("clamp"), clip = clamping("clip");
export const clamp_min = operator("clamp_min", "(input: Tensor, min: Operand) => Tensor")(({ input, min }) => clamp(input, min));
export const clamp_max = operator("clamp_max", "(input: Tensor, max: Operand) => Tensor")(({ input, max }) => clamp(input, null, max));

export const where = operator("where", "(condition: Tensor, input: Operand, other: Operand) => Tensor")(({ condition, input, other }) => {
  if (condition.dtype !== "bool") throw new TypeError(`A condition must be bool, not ${condition.dtype}.`);
  const dtype = resultType([input, other]), out = mapped("where", [condition, input, other], ["bool", dtype, dtype], dtype);
  return derived(out, [input, [condition], (g, c: Tensor) => where(c, g, 0)], [other, [condition], (g, c: Tensor) => where(c, 0, g)]);
});

export const masked_fill = operator("masked_fill", "(input: Tensor, mask: Tensor, value: Operand) => Tensor")(({ input, mask, value }) =>
  where(mask, isNumber(value) && isFloating(input.dtype) ? value : scalarOf(value, input.dtype), input));

const LARGEST: Partial<Record<DType, number>> = { float16: 65504, bfloat16: (2 - 2 ** -7) * 2 ** 127, float32: (2 - 2 ** -23) * 2 ** 127 };

export const nan_to_num = operator("nan_to_num", "(input: Tensor, nan: number = null, posinf: number = null, neginf: number = null) => Tensor")(
  ({ input: x, nan, posinf, neginf }) => {
    const largest = LARGEST[x.dtype];
    if (!largest) return x.clone();
    return x.masked_fill(x.isnan(), nan ?? 0).masked_fill(x.eq(Infinity), posinf ?? largest).masked_fill(x.eq(-Infinity), neginf ?? -largest);
  });

/** @internal */
export const CLOSE = "(input: Tensor, other: Tensor, rtol: number = 1e-5, atol: number = 1e-8, equal_nan: boolean = false)";
export const isclose = operator("isclose", `${CLOSE} => Tensor`)(({ input, other, rtol, atol, equal_nan }) => {
  if (input.dtype !== other.dtype) throw new TypeError(`${input} and ${other} must have the same dtype.`);
  const [a, b] = [input, other].map((x) => x.detach().to(floating(x.dtype))), gap = a.sub(b).abs();
  const close = input.eq(other).logical_or(gap.isfinite().logical_and(gap.le(b.mul(rtol).abs().add(atol))));
  return equal_nan ? close.logical_or(a.isnan().logical_and(b.isnan())) : close;
});
