// What the built-in layers share.
import type { DType } from "../dtypes.js";
import type { Constructor } from "../operator.js";
import { uniform } from "../random.js";
import { local } from "../scope.js";
import { checkedShape } from "../shapes.js";
import type { Shape } from "../shapes.js";
import { signature } from "../signature.js";
import type { Bound, Call, OneLine } from "../signature_types.js";
import { Tensor } from "../tensor.js";
import { Module } from "./module.js";
import { Parameter } from "./parameter.js";

/** A module from one tensor to one tensor. */
export type Layer = Module & { forward(input: Tensor): Tensor };

/** Each argument is a field, as in PyTorch. `bias` and `dtype` decide which tensors are made, and are only in `options`. */
export type Configured<Text> = Module & Omit<Bound<Text>, "bias" | "dtype"> & { readonly options: Readonly<Bound<Text>> };

/** @internal The last parameters of a layer that makes tensors. */
export const FACTORY = "device = null, dtype: DType = null";

/** @internal The base of a layer whose constructor has this signature. */
export function layer<Text extends string>(name: string, text: Text): Constructor<OneLine<Text>, Configured<OneLine<Text>>> {
  const own = signature(name, text);
  return class extends Module {
    static readonly signature = own;

    constructor(...given: Call<OneLine<Text>>) {
      super();
      const options: Record<string, unknown> = own.bind(given);
      Object.defineProperty(this, "options", { value: Object.freeze(options) });
      for (const [key, value] of Object.entries(options)) {
        if (value instanceof Tensor) this.register_buffer(key, value);
        else if (key !== "bias" && key !== "dtype") Object.assign(this, { [key]: value });
      }
    }
  } as never;
}

const INPUT = signature("forward", "(input: Tensor)");
/** @internal The one argument of `forward`. */
export const sole = (given: [input: Tensor]): Tensor => INPUT.bind(given).input;

/** @internal The base of a layer with no tensors. */
export function stateless<Text extends string>(
  name: string, text: Text, compute: (input: Tensor, fields: Bound<OneLine<Text>>, training: boolean) => Tensor,
): Constructor<OneLine<Text>, Configured<OneLine<Text>> & Layer> {
  return class extends (layer(name, text) as unknown as new () => Configured<"()">) {
    forward(...given: [input: Tensor]): Tensor {
      return compute(sole(given), fieldsOf(this) as never, this.training);
    }
  } as never;
}

/** @internal The constructor's arguments, with any changes made to their fields since. */
export const fieldsOf = <Options extends object>(module: { options: Options }): Options =>
  Object.fromEntries(Object.keys(module.options).map((key) => [key, module[key as never]])) as Options;

/** @internal */
export const learned = (make: () => Tensor): Tensor => local(() => Parameter(make()));

/** @internal PyTorch's first values for most weights and biases. */
export const drawn = (shape: Shape, fanIn: number, dtype: DType | null): Tensor =>
  learned(() => uniform(checkedShape(shape), fanIn && -(fanIn ** -0.5), fanIn && fanIn ** -0.5, { dtype }));
