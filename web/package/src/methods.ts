// Every operator whose first parameter is `input` is also that tensor's method.
import * as arranging from "./arranging.js";
import * as comparing from "./comparing.js";
import type { Values } from "./dtypes.js";
import * as inPlace from "./in_place.js";
import * as indexing from "./indexing.js";
import type { Subscript } from "./indexing.js";
import type { Declared } from "./operator.js";
import * as own from "./own_methods.js";
import * as pointwise from "./pointwise.js";
import * as products from "./products.js";
import * as properties from "./properties.js";
import * as random from "./random.js";
import * as reductions from "./reductions.js";
import { range } from "./shapes.js";
import type { Overloads, WithoutFirst } from "./signature_types.js";
import { Tensor } from "./tensor.js";
import type { List } from "./transfers.js";
import * as views from "./views.js";

type Functions = typeof own & Pick<typeof random, "bernoulli" | "multinomial"> & Omit<
  typeof arranging & typeof comparing & typeof inPlace & typeof indexing & typeof pointwise & typeof products & typeof properties &
    typeof reductions & typeof views,
  keyof typeof own
>;

/** A method with this signature, or with several. Arguments go by position, or by name in a last object. */
export type Method<Texts extends string> = Overloads<Texts> & Declared<string>;

export type Methods = {
  readonly [Name in Exclude<keyof Functions, "cat" | "stack" | "meshgrid" | "index" | "data" | "tolist">]:
    Functions[Name] extends Declared<infer Texts> ? Method<WithoutFirst<Texts>> : never;
};

declare module "./tensor.js" {
  interface Tensor extends Methods {
    /** A view with the dimensions in reverse order. */
    readonly T: Tensor;
    /** A view with the last two dimensions swapped. */
    readonly mT: Tensor;
    /** As `x[...]` is in Python: `x.index(0, "1:", "...", null, rows)`. With a tensor or an array it is a copy, and else a view. */
    index(...subscripts: Subscript[]): Tensor;
    /** The elements in row-major order, in the typed array of their dtype. 16-bit floats come as float32, and bool as uint8. */
    data<Array extends Values = Float32Array<ArrayBuffer>>(): Promise<Values extends Array ? Float32Array<ArrayBuffer> : Array>;
    /** The elements in nested arrays. Their type depends on the shape, so name it if you can: `tolist<number[][]>()`. */
    tolist<Nesting extends List = any>(): Promise<Nesting>;
  }
}

const all = { ...arranging, ...comparing, ...inPlace, ...indexing, ...pointwise, ...products, ...properties, ...reductions, ...views };
for (const [name, operator] of Object.entries({ ...all, ...own, bernoulli: random.bernoulli, multinomial: random.multinomial })) {
  const { signatures } = operator as Partial<Declared<string>>;
  if (!signatures?.[0].text.startsWith("(input: ")) continue;
  const method = function (this: Tensor, ...rest: unknown[]) {
    return (operator as (...given: unknown[]) => unknown)(this, ...rest);
  };
  Object.defineProperty(Tensor.prototype, name, { value: Object.assign(method, { signatures }) });
}

Object.defineProperties(Tensor.prototype, {
  T: { get(this: Tensor) { return this.permute(range(this.ndim).reverse()); } },
  mT: { get(this: Tensor) { return this.transpose(-2, -1); } },
  index: { value(this: Tensor, ...subscripts: Subscript[]) { return indexing.index(this, subscripts); } },
});

// Brackets would do nothing in silence. Only a proxy could catch every place, and it would slow each call down.
function refuseBrackets(): never {
  throw new TypeError("Brackets do not index a tensor. Use x.index(0), and x.index(0).copy_(y) to assign.");
}
for (const place of [-1, 0, 1, 2]) Object.defineProperty(Tensor.prototype, place, { get: refuseBrackets, set: refuseBrackets });
