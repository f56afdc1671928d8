import { signature } from "../signature.js";
import type { Signature } from "../signature.js";
import type { Call } from "../signature_types.js";
import type { Tensor } from "../tensor.js";

type Text = "(data: Tensor, requires_grad: boolean = true)";
const SIGNATURE: Signature<Text> = signature("Parameter", "(data: Tensor, requires_grad: boolean = true)");

const parameters = new WeakSet<object>();

/** @internal */
export const isParameter = (x: unknown): boolean => parameters.has(x as object);

function marked(...given: Call<Text>): Tensor {
  const { data, requires_grad } = SIGNATURE.bind(given), parameter = data.detach().requires_grad_(requires_grad).keep();
  parameters.add(parameter);
  return parameter;
}

export type Parameter = Tensor;

/** Marks a tensor as something that a module learns. No scope frees it. It works with or without `new`. */
export const Parameter = Object.defineProperties(marked, { signature: { value: SIGNATURE }, [Symbol.hasInstance]: { value: isParameter } }) as {
  new (...given: Call<Text>): Tensor;
  (...given: Call<Text>): Tensor;
  readonly signature: Signature<Text>;
};
