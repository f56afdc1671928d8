// Every function whose first argument is a tensor is also that tensor's method.
import * as backward from "./backward.js";
import * as inPlace from "./in_place.js";
import * as indexing from "./indexing.js";
import * as pointwise from "./pointwise.js";
import * as products from "./products.js";
import * as reductions from "./reductions.js";
import { Tensor } from "./tensor.js";
import type { Operand } from "./tensor.js";
import * as transfers from "./transfers.js";
import * as views from "./views.js";

const OTHERS = ["cat", "stack", "where", "max", "min", "affine", "formula", "floats", "softmaxOf", "bytesOf"] as const;

type Functions = typeof backward & typeof inPlace & typeof indexing & typeof pointwise & typeof products &
  typeof reductions & typeof transfers & typeof views;
type Bound<Function> = Function extends (x: Tensor, ...rest: infer Rest) => infer Result ? (...rest: Rest) => Result : never;
type Extreme = { (): Tensor; (dim: number, keepdim?: boolean): reductions.Picked };

export type Methods = { [Name in Exclude<keyof Functions, (typeof OTHERS)[number]>]: Bound<Functions[Name]> } & {
  max: Extreme;
  min: Extreme;
  where(condition: Tensor, other: Operand): Tensor;
};

const all = { ...backward, ...inPlace, ...indexing, ...pointwise, ...products, ...reductions, ...transfers, ...views };
const chosen = Object.entries(all).filter(([name]) => !OTHERS.some((other) => other === name));
const where = (x: Tensor, condition: Tensor, other: Operand) => pointwise.where(condition, x, other);
for (const [name, operator] of [...chosen, ...Object.entries({ where, max: all.max, min: all.min })]) {
  Object.defineProperty(Tensor.prototype, name, {
    value(this: Tensor, ...rest: unknown[]) {
      return (operator as (...all: unknown[]) => unknown)(this, ...rest);
    },
  });
}
