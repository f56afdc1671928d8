import { derived } from "./autograd.js";
import type { Formula, Rule } from "./autograd.js";
import { core } from "./device.js";
import { DTYPES, isFloating, resultType } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { full_like, zeros_like } from "./factories.js";
import { scoped } from "./scope.js";
import { broadcast } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Tensor, checkedTensor } from "./tensor.js";
import type { Operand } from "./tensor.js";

export type Unary = (x: Tensor) => Tensor;
export type Binary = (a: Operand, b: Operand) => Tensor;

const isNumber = (x: Operand): x is number | boolean => typeof x === "number" || typeof x === "boolean";
const shapeOf = (operands: Operand[]): Shape =>
  operands.reduce<Shape>((shape, x) => (isNumber(x) ? shape : broadcast(shape, checkedTensor(x).shape)), []);
const argument = (x: Operand, dtype: DType) => (isNumber(x) ? { value: Number(x), dtype } : x);
const floating = (dtype: DType): DType => (isFloating(dtype) ? dtype : "float32");

/** @internal One of the formulas of src/web/formulas.cpp. `types` turns the promoted dtype into that to compute in. */
export function formula(name: string, operands: Operand[], types: (dtype: DType) => DType = floating, result?: DType): Tensor {
  const shape = shapeOf(operands), dtype = types(resultType(operands)), out = Tensor.empty(shape, result ?? dtype);
  const inputs = operands.map((x) => argument(x, dtype));
  core().call("pointwise", core().formulas[name], out, inputs, inputs.map(() => DTYPES[dtype].code));
  return out;
}

const kept = (dtype: DType): DType => dtype;
function numeric(dtype: DType): DType {
  if (dtype === "bool") throw new TypeError("This operator takes no bool; use logical_not or logical_xor.");
  return dtype;
}

/** The gradient is found from the input, or from the result. */
const ofInput = (name: string, slope: (g: Tensor, x: Tensor) => Tensor, types = floating): Unary => (x) =>
  derived(formula(name, [x], types), [x, [x], slope]);
const ofResult = (name: string, slope: (g: Tensor, y: Tensor) => Tensor): Unary => (x) => {
  const y = formula(name, [x]);
  return derived(y, [x, [y], slope]);
};
const flat = (name: string): Unary => (x) => derived(formula(name, [x], kept), [x, [], (g) => zeros_like(g)]);
const test = (name: string) => (...operands: Operand[]): Tensor => formula(name, operands, kept, "bool");

export const neg: Unary = (x) => derived(formula("neg", [x], numeric), [x, [], neg]);
export const abs = ofInput("abs", (g, x) => g.mul(x.sign()), numeric);
export const square = ofInput("square", (g, x) => g.mul(x.mul(2)), (dtype) => (dtype === "bool" ? "int64" : dtype));
export const frac: Unary = (x) => derived(formula("frac", [x]), [x, [], (g) => g]);
export const sign = flat("sign"), floor = flat("floor"), ceil = flat("ceil"), trunc = flat("trunc"), round = flat("round");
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
export const silu = ofInput("silu", (g, x) => formula("silu_backward", [g, x]));
export const deg2rad: Unary = (x) => mul(x, Math.PI / 180);
export const rad2deg: Unary = (x) => mul(x, 180 / Math.PI);

export function relu(x: Tensor): Tensor {
  const y = formula("maximum", [x, 0], numeric);
  return derived(y, [x, [y], (g, result: Tensor) => formula("threshold_backward", [result, g, 0])]);
}

export const isnan: Unary = test("isnan"), isinf: Unary = test("isinf"), isfinite: Unary = test("isfinite");
export const logical_not: Unary = test("logical_not");
export const eq: Binary = test("eq"), ne: Binary = test("ne"), lt: Binary = test("lt"), le: Binary = test("le");
export const gt: Binary = test("gt"), ge: Binary = test("ge"), logical_and: Binary = test("logical_and");
export const logical_or: Binary = test("logical_or"), logical_xor: Binary = test("logical_xor");

type Slope = (g: Tensor, a: Operand, b: Operand) => Tensor;
/** For gradients that need both inputs. */
const ofBoth = (name: string, first: Slope, second: Slope, types = floating): Binary => (a, b) =>
  derived(formula(name, [a, b], types), [a, [a, b], first], [b, [a, b], second]);
const symmetric = (name: string, slope: Slope, types = floating): Binary => ofBoth(name, slope, (g, a, b) => slope(g, b, a), types);
const scaled = (b: Operand, alpha: number): Operand => (alpha === 1 ? b : isNumber(b) ? Number(b) * alpha : mul(b, alpha));

export function add(a: Operand, b: Operand, { alpha = 1 } = {}): Tensor {
  if (alpha !== 1) return scoped(() => add(a, scaled(b, alpha)))();
  return derived(formula("add", [a, b], kept), [a, [], (g) => g], [b, [], (g) => g]);
}

export function sub(a: Operand, b: Operand, { alpha = 1 } = {}): Tensor {
  if (alpha !== 1) return scoped(() => sub(a, scaled(b, alpha)))();
  return derived(formula("sub", [a, b], numeric), [a, [], (g) => g], [b, [], neg]);
}

export const mul: Binary = (a, b) => derived(formula("mul", [a, b], kept), [a, [b], mul], [b, [a], mul]);
export const div: Binary = (a, b) =>
  derived(formula("div", [a, b]), [a, [b], div], [b, [a, b], (g, x: Operand, y: Tensor) => g.neg().mul(div(x, y).div(y))]);

// The exponents that PyTorch treats apart, with their own special values.
const POWERS = new Map([[2, "square"], [3, "cube"], [0.5, "sqrt"], [-0.5, "rsqrt"], [-1, "reciprocal"]]);

export function pow(base: Operand, exponent: Operand): Tensor {
  const dtype = resultType([base, exponent]), special = isFloating(dtype) && POWERS.get(exponent as number);
  if (!isFloating(dtype) && typeof exponent === "number" && exponent < 0) throw new RangeError("Integers have no negative powers.");
  const ofBase: Slope = (g, x, n) =>
    isNumber(n) ? (n ? g.mul(pow(x, Number(n) - 1).mul(n)) : zeros_like(g)) : g.mul(where(n.eq(0), 0, n.mul(pow(x, n.sub(1)))));
  const ofExponent: Slope = (g, x, n) =>
    g.mul(where(eq(x, 0).logical_and(ge(n, 0)), 0, pow(x, n).mul(isNumber(x) ? Math.log(Number(x)) : x.log())));
  const result = special ? formula(special, [base]) : formula("pow", [base, exponent], numeric);
  return derived(result, [base, [base, exponent], ofBase], [exponent, [base, exponent], ofExponent]);
}

const squares = (a: Operand, b: Operand): Tensor => mul(a, a).add(mul(b, b));
export const atan2 = ofBoth("atan2", (g, a, b) => g.mul(b).div(squares(a, b)), (g, a, b) => g.neg().mul(a).div(squares(a, b)));
export const hypot: Binary = symmetric("hypot", (g, a, b) => g.mul(div(a, hypot(a, b))));
export const copysign: Binary = ofBoth("copysign", (g, a, b) => g.mul(where(eq(a, 0), 0, copysign(a, b).div(a))), (g) => zeros_like(g));
export const xlogy: Binary = ofBoth("xlogy", (g, a, b) => where(eq(a, 0).logical_and(le(b, 0)), 0, xlogy(g, b)), (g, a, b) => g.mul(a).div(b));
export const logaddexp = symmetric("logaddexp", (g, a, b) => g.div(sub(b, a).exp().add(1)));
export const logaddexp2 = symmetric("logaddexp2", (g, a, b) => g.div(sub(b, a).exp2().add(1)));
export const maximum = symmetric("maximum", (g, a, b) => where(lt(a, b), 0, where(eq(a, b), g.mul(0.5), g)), kept);
export const minimum = symmetric("minimum", (g, a, b) => where(gt(a, b), 0, where(eq(a, b), g.mul(0.5), g)), kept);
export const ldexp = scoped((a: Operand, b: Operand): Tensor => mul(a, isNumber(b) ? 2 ** Number(b) : exp2(b)));

function quotient(a: Operand, b: Operand, givesRest: boolean): Tensor {
  const shape = shapeOf([a, b]), dtype = numeric(resultType([a, b]));
  if (isFloating(dtype)) return formula(givesRest ? "remainder" : "floor_divide", [a, b]);
  const out = Tensor.empty(shape, dtype);
  core().call("divide_integers", out, argument(a, dtype), argument(b, dtype), givesRest);
  return out;
}

export const floor_divide: Binary = (a, b) => quotient(a, b, false);
export const remainder: Binary = (a, b) =>
  derived(quotient(a, b, true), [a, [], (g) => g], [b, [a, b], (g, x: Operand, y: Operand) => g.neg().mul(floor_divide(x, y))]);

export function lerp(start: Tensor, end: Operand, weight: Operand): Tensor {
  const ofWeight: Slope = (g, a, b) => g.mul(sub(b, a));
  return derived(
    formula("lerp", [start, end, weight]),
    [start, [weight], (g, w: Operand) => g.mul(isNumber(w) ? 1 - Number(w) : sub(1, w))],
    [end, [weight], mul],
    [weight, [start, end], ofWeight],
  );
}

export const clamp = scoped((x: Tensor, min?: number | null, max?: number | null): Tensor => {
  const above = min == null ? x.laidOut() : formula("maximum", [x, min], kept);
  const inside: Formula = (g, input: Tensor) => where(input.ge(min ?? -Infinity).logical_and(input.le(max ?? Infinity)), g, 0);
  if (min == null && max == null) throw new TypeError("clamp needs a min or a max.");
  return derived(max == null ? above : formula("minimum", [above, max], kept), [x, [x], inside]);
});


export function where(condition: Tensor, a: Operand, b: Operand): Tensor {
  if (checkedTensor(condition).dtype !== "bool") throw new TypeError(`A condition must be bool, not ${condition.dtype}.`);
  const shape = shapeOf([condition, a, b]), dtype = resultType([a, b]), out = Tensor.empty(shape, dtype), { code } = DTYPES[dtype];
  core().call("pointwise", core().formulas.where, out, [condition, argument(a, dtype), argument(b, dtype)], [DTYPES.bool.code, code, code]);
  const rules: Rule[] = [[a, [condition], (g, c: Tensor) => where(c, g, 0)], [b, [condition], (g, c: Tensor) => where(c, 0, g)]];
  return derived(out, ...rules);
}

export const masked_fill = scoped((x: Tensor, mask: Tensor, value: number | boolean): Tensor =>
  where(mask, isFloating(x.dtype) ? value : full_like(x, value), x));
