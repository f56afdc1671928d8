import * as arranging from "./arranging.js";
import { declared, overloaded } from "./operator.js";
import type { Declared, Operator } from "./operator.js";
import * as pointwise from "./pointwise.js";
import { normal, uniform } from "./random.js";
import type { Tensor } from "./tensor.js";
import { overwrite } from "./writing.js";

/** The form in place takes the same arguments. */
function inPlace<Texts extends string>(plain: Declared<Texts>): Operator<Texts> {
  const compute = plain as unknown as (named: object) => Tensor;
  const forms = plain.signatures.map(({ name, text }) =>
    declared(`${name}_`, text as "(input: Tensor) => Tensor")((given) =>
      overwrite(given.input, Object.values(given), (input) => compute({ ...given, input }))));
  return overloaded(...forms) as never;
}

export const copy_ = declared("copy_", "(input: Tensor, src: Tensor) => Tensor")(({ input, src }) =>
  overwrite(input, [src], () => src.to(input.dtype, { copy: true })));
export const fill_ = declared("fill_", "(input: Tensor, value: Operand) => Tensor")(({ input, value }) =>
  overwrite(input, [value], () => pointwise.scalarOf(value, input.dtype)));
export const zero_ = declared("zero_", "(input: Tensor) => Tensor")(({ input }) => fill_(input, 0));
export const uniform_ = declared("uniform_", "(input: Tensor, from: number = 0, to: number = 1) => Tensor")(({ input, from, to }) =>
  overwrite(input, [], () => uniform(input.shape, from, to, { dtype: input.dtype })));
export const normal_ = declared("normal_", "(input: Tensor, mean: number = 0, std: number = 1) => Tensor")(({ input, mean, std }) =>
  overwrite(input, [], () => normal(input.shape, mean, std, { dtype: input.dtype })));

export const add_ = inPlace(pointwise.add), sub_ = inPlace(pointwise.sub), mul_ = inPlace(pointwise.mul), div_ = inPlace(pointwise.div);
export const pow_ = inPlace(pointwise.pow), addcmul_ = inPlace(pointwise.addcmul), addcdiv_ = inPlace(pointwise.addcdiv);
export const neg_ = inPlace(pointwise.neg), abs_ = inPlace(pointwise.abs), sqrt_ = inPlace(pointwise.sqrt);
export const exp_ = inPlace(pointwise.exp), log_ = inPlace(pointwise.log), round_ = inPlace(pointwise.round);
export const floor_ = inPlace(pointwise.floor), relu_ = inPlace(pointwise.relu), sigmoid_ = inPlace(pointwise.sigmoid);
export const tanh_ = inPlace(pointwise.tanh), lerp_ = inPlace(pointwise.lerp), clamp_ = inPlace(pointwise.clamp);
export const masked_fill_ = inPlace(pointwise.masked_fill), tril_ = inPlace(arranging.tril), triu_ = inPlace(arranging.triu);
