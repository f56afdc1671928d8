// What the text of a signature means to TypeScript. signature.ts reads the same text at run time.
import type { DType } from "./dtypes.js";
import type { Operand, Tensor } from "./tensor.js";

/** Nested arrays of numbers, or a typed array. */
export type Nested = number | boolean | bigint | ArrayLike<Nested>;

/** Values and where each came from. It can also be taken apart as `[values, indices]`. */
export type Picked = [Tensor, Tensor] & { values: Tensor; indices: Tensor };

/** The types that a signature can name. */
export interface Types {
  null: null;
  void: void;
  boolean: boolean;
  string: string;
  /** A whole number. */
  int: number;
  number: number;
  /** A number or a boolean. */
  Scalar: number | boolean;
  /** One whole number, or an array of them. */
  Ints: number | readonly number[];
  DType: DType;
  Tensor: Tensor;
  /** A tensor, a number or a boolean. */
  Operand: Operand;
  /** One tensor, or any iterable of them. */
  Tensors: Tensor | Iterable<Tensor>;
  /** Tensors of indices, with null for a whole dimension. */
  Indices: readonly (Tensor | null)[];
  Function: (...inputs: any[]) => unknown;
  Nested: Nested;
  Picked: Picked;
}

type Unindented<Text> = Text extends ` ${infer Rest}` ? Unindented<Rest> : Text;
export type OneLine<Text extends string> = Text extends `${infer First}\n${infer Rest}` ? `${First} ${OneLine<Unindented<Rest>>}` : Text;

type Split<Text> = Text extends `${infer First}, ${infer Rest}` ? [First, ...Split<Rest>] : Text extends "" ? [] : [Text];
type Listed<Text> = Text extends `(${infer List})${string}` ? Split<List> : never;

type Taken<Type> =
  Type extends `${infer First} | ${infer Rest}` ? Taken<First> | Taken<Rest>
  : Type extends `'${infer Word}'` ? Word
  : Type extends `${infer Item}[]` ? readonly Taken<Item>[]
  : Types[Type & keyof Types];

type Made<Type> =
  Type extends `Promise<${infer Value}>` ? Promise<Made<Value>>
  : Type extends `${infer Item}[]` ? Made<Item>[]
  : Types[Type & keyof Types];

type NameOf<Parameter> =
  Parameter extends `...${infer Rest}` ? NameOf<Rest>
  : Parameter extends `${infer Name}: ${string}` ? Name
  : Parameter extends `${infer Name} = ${string}` ? Name
  : never;

type TypeOf<Parameter> =
  Parameter extends `${string}: ${infer Type} = null` ? Taken<Type> | null
  : Parameter extends `${string}: ${infer Type} = ${string}` ? Taken<Type>
  : Parameter extends `${string}: ${infer Type}` ? Taken<Type>
  : Parameter extends `${string} = ${infer Only extends null | boolean | number}` ? Only
  : never;

type Optional = `${string} = ${string}`;
/** Since every name may be optional, a tensor or an array would otherwise pass for the last object. */
type PlainObject = object & { [Symbol.dispose]?: never; [Symbol.iterator]?: never };
type Named<Parameters> = PlainObject & { [One in Exclude<Parameters, Optional> as NameOf<One>]: TypeOf<One> } & {
  [One in Extract<Parameters, Optional> as NameOf<One>]?: TypeOf<One>;
};

type LastObject<Parameters> =
  [Parameters] extends [never] ? []
  : [Exclude<Parameters, Optional | "*">] extends [never] ? [named?: Named<Parameters>]
  : [named: Named<Parameters>];

/** Each place at which a call can turn from positions to names. */
type Forms<List extends unknown[], Before extends unknown[]> =
  | [...Before, ...LastObject<List[number]>]
  | (List extends [infer First, ...infer Rest]
      ? First extends "*" ? never
        : First extends `...${string}: ${infer Item}[]`
          ? | [...Before, list: TypeOf<First>, ...LastObject<Rest[number]>]
            | [...Before, ...items: Taken<Item>[]]
            | ([Rest[number]] extends [never] ? never : [...Before, ...items: Taken<Item>[], named: Named<Rest[number]>])
        : Forms<Rest, [...Before, value: TypeOf<First> | (First extends Optional ? undefined : never)]>
      : never);

/** The arguments of any call that fits the signature. */
export type Call<Text> = Forms<Listed<Text>, []>;
/** The parameters that are honoured, with their defaults filled in. */
export type Bound<Text> = { [One in Extract<Listed<Text>[number], `${string}: ${string}`> as NameOf<One>]: TypeOf<One> };
export type Returned<Text> = Text extends `${string} => ${infer Type}` ? Made<Type> : never;

type Everyone<Functions> = (Functions extends unknown ? (one: Functions) => void : never) extends (all: infer All) => void ? All : never;
/** A function with an overload for each text. */
export type Overloads<Texts> = Everyone<Texts extends unknown ? (...given: Call<Texts>) => Returned<Texts> : never>;

export type WithoutFirst<Text> =
  Text extends `(${string}, ${infer Rest}` ? `(${Rest}` : Text extends `(${string})${infer Result}` ? `()${Result}` : never;
