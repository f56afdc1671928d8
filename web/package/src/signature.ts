// Every function, method, layer and optimizer declares PyTorch's parameters in a text such as
//
//   (input: Tensor, dim: Ints = null, inplace = false, *, dtype: DType = null) => Tensor
//
// Those after `*` are given only by name. One with no type is refused unless it has its default, and is there to keep the
// positions of the others. `...size: int[]` takes an array or its items. A parameter that is left out is refused as unknown.
import { DTYPES } from "./dtypes.js";
import type { Bound, Call, OneLine, Types } from "./signature_types.js";
import { Tensor } from "./tensor.js";

type Test = (value: unknown) => boolean;

export const isPlain = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !(value instanceof Tensor) && !(Symbol.toStringTag in value) &&
  // One step from the root, so that objects of another frame count too.
  Object.getPrototypeOf(Object.getPrototypeOf(value) ?? value) === null;
/** A tensor does not count, so that its rows are never taken for a list of arguments. */
export const isIterable = (value: unknown): value is Iterable<unknown> =>
  value instanceof Object && Symbol.iterator in value && !(value instanceof Tensor);

const isTensor: Test = (x) => x instanceof Tensor;
const isScalar: Test = (x) => typeof x === "number" || typeof x === "boolean";
const arrayOf = (isItem: Test): Test => (x) => Array.isArray(x) && x.every(isItem);
const isIntArray = arrayOf(Number.isInteger);

const TESTS: Record<string, Test> = {
  null: (x) => x === null,
  boolean: (x) => typeof x === "boolean",
  string: (x) => typeof x === "string",
  int: Number.isInteger,
  number: (x) => typeof x === "number",
  Scalar: isScalar,
  Ints: (x) => Number.isInteger(x) || isIntArray(x),
  DType: (x) => typeof x === "string" && Object.hasOwn(DTYPES, x),
  Tensor: isTensor,
  Operand: (x) => isTensor(x) || isScalar(x),
  Tensors: (x) => isTensor(x) || (Array.isArray(x) ? x.every(isTensor) : isIterable(x)),
  Indices: arrayOf((x) => x === null || isTensor(x)),
  Function: (x) => typeof x === "function",
  Nested: (x) => isScalar(x) || typeof x === "bigint" || Array.isArray(x) || ArrayBuffer.isView(x),
};

/** @internal Lets signatures name a type of a higher layer, which also adds it to `Types`. */
export function defineType(name: keyof Types, test: Test): void {
  TESTS[name] = test;
}

function testOf(type: string): Test {
  const choices = type.split(" | ").map((one): Test => {
    if (one.startsWith("'")) return (x) => x === one.slice(1, -1);
    return one.endsWith("[]") ? arrayOf(testOf(one.slice(0, -2))) : TESTS[one];
  });
  return choices.length === 1 ? choices[0] : (x) => choices.some((test) => test(x));
}

/** @internal A value, as a message names it. */
export function described(value: unknown, depth = 0): string {
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value === "function") return "a function";
  if (typeof value === "bigint") return `${value}n`;
  if (typeof value !== "object" || value === null || value instanceof Tensor) return String(value);
  if (value instanceof Promise) return "a Promise (is an await missing?)";
  if (isPlain(value)) return `{ ${Object.keys(value).slice(0, 6).join(", ")} }`;
  if (!Array.isArray(value)) return `an instance of ${value.constructor?.name}`;
  const items = depth > 1 ? [] : value.slice(0, 6).map((item) => described(item, depth + 1));
  return `[${[...items, ...(items.length < value.length ? ["..."] : [])].join(", ")}]`;
}

/** @internal What was given as `Tensors`. An iterator's items can be checked only now. */
export function listOf(tensors: Tensor | Iterable<Tensor>): Tensor[] {
  const list = tensors instanceof Tensor ? [tensors] : [...tensors];
  if (!list.every(isTensor)) throw new TypeError(`Expected tensors, not ${described(list)}.`);
  return list;
}

class Parameter {
  readonly name: string;
  readonly type: string | undefined;
  /** Undefined if it must be given. */
  readonly fallback: unknown;
  readonly takesRest: boolean;
  private readonly test: Test | undefined;

  constructor(text: string, readonly isPositional: boolean) {
    const [, dots, name, type, fallback] = /^(\.\.\.)?(\w+)(?:: (.+?))?(?: = (.+))?$/.exec(text)!;
    [this.name, this.type, this.takesRest] = [name, type, dots !== undefined];
    this.fallback = fallback && Object.freeze(JSON.parse(fallback.replaceAll("'", '"')));
    this.test = type ? testOf(type) : undefined;
  }

  takes(value: unknown): boolean {
    return value !== undefined && (value === this.fallback || (this.test?.(value) ?? false));
  }

  faultOf(value: unknown): string {
    const { name, type, fallback } = this;
    if (value === undefined) return `${name} is missing`;
    if (!type) return `${name} is not supported, so it can only be ${fallback}, not ${described(value)}`;
    if (type === "DType") return `${name}: there is no dtype ${described(value)}, only ${Object.keys(DTYPES).join(", ")}`;
    return `${name} must be ${type}, not ${described(value)}`;
  }
}

/** A name and its parameters. */
export class Signature<Text extends string = string> {
  private readonly parameters: Parameter[];
  private readonly names: Set<string>;
  private readonly positions: number;

  /** @internal */
  constructor(readonly name: string, readonly text: Text) {
    const listed = text.slice(1, text.indexOf(")")).split(", "), star = listed.includes("*") ? listed.indexOf("*") : Infinity;
    this.parameters = listed.flatMap((one, i) => (one === "" || one === "*" ? [] : new Parameter(one, i < star)));
    this.names = new Set(this.parameters.map((one) => one.name));
    this.positions = this.parameters.filter((one) => one.isPositional).length;
  }

  /** @internal The values by name, or why the call does not fit. */
  match(given: readonly unknown[]): Bound<Text> | string {
    const { parameters, positions } = this, last = given.at(-1);
    const hasNames = isPlain(last) && !(given.length <= positions && parameters[given.length - 1].takes(last));
    const named = hasNames ? last : undefined, count = given.length - Number(hasNames);
    for (const key in named) if (!this.names.has(key)) return `there is no option "${key}"`;
    if (count > positions && !parameters[positions - 1]?.takesRest)
      return `it takes at most ${positions} by position, so ${described(given[positions])} is an argument too many`;
    const bound: Record<string, unknown> = {};
    for (let i = 0; i < parameters.length; ++i) {
      const parameter = parameters[i], { name } = parameter, byName = named?.[name];
      let value = i < count && i < positions ? given[i] : undefined;
      if (parameter.takesRest && !(count === i + 1 && Array.isArray(value)) && (count > i || byName === undefined)) value = given.slice(i, count);
      if (value !== undefined && byName !== undefined) return `${name} is given both by position and by name`;
      if (value === undefined) value = byName === undefined ? parameter.fallback : byName;
      if (!parameter.takes(value)) return parameter.faultOf(value);
      if (parameter.type) bound[name] = value;
    }
    return bound as Bound<Text>;
  }

  /** @internal */
  bind(given: Call<Text>): Bound<Text> {
    const bound = this.match(given);
    if (typeof bound === "string") throw misfit([this], given);
    return bound;
  }

  toString(): string {
    return this.name + this.text;
  }
}

/** @internal For a call that fits none of the signatures. */
export function misfit(signatures: readonly Signature[], given: readonly unknown[]): TypeError {
  const faults = signatures.map((one) => `${one.name}: ${one.match(given)}.\n  The signature is ${one}`);
  return new TypeError(faults.join("\n"));
}

/** @internal The text may run over several lines. */
export const signature = <Text extends string>(name: string, text: Text): Signature<OneLine<Text>> =>
  new Signature(name, text.replace(/\n */g, " ") as OneLine<Text>);

/** @internal Those of a class's methods, by name. */
export const signatures = <const Texts extends Record<string, string>>(texts: Texts): { [Name in keyof Texts]: Signature<Texts[Name]> } =>
  Object.fromEntries(Object.entries(texts).map(([name, text]) => [name, signature(name, text)])) as never;
