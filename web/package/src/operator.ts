// Makes functions and classes that check their arguments against a signature.
import { local } from "./scope.js";
import { misfit, signature } from "./signature.js";
import type { Signature } from "./signature.js";
import type { Bound, Call, OneLine, Overloads } from "./signature_types.js";

export interface Declared<Texts extends string> {
  readonly signatures: readonly Signature<Texts>[];
}

/** A function with this signature, or with several. Arguments go by position, or by name in a last object. */
export type Operator<Texts extends string> = Overloads<Texts> & Declared<Texts>;

// The body returns what the signature says. Were TypeScript to check that, it could not find an operator's type without those
// of the methods that it uses, which stem from the operators.
type Definer<Text extends string> = (body: (bound: Bound<Text>) => void) => Operator<Text>;

type AnyBody = (bound: never) => unknown;
const bodies = new WeakMap<Signature, AnyBody>();

function dispatching(signatures: readonly Signature[]): unknown {
  const ordered = signatures.map((one) => bodies.get(one)!);
  const call = (...given: unknown[]) => {
    for (let i = 0; i < signatures.length; ++i) {
      const bound = signatures[i].match(given);
      if (typeof bound !== "string") return ordered[i](bound as never);
    }
    throw misfit(signatures, given);
  };
  return Object.defineProperties(call, { name: { value: signatures[0].name }, signatures: { value: signatures } });
}

/** @internal For a body that awaits, or that makes no temporary tensors. */
export const declared = <Text extends string>(name: string, text: Text): Definer<OneLine<Text>> => (body) => {
  const own = signature(name, text);
  bodies.set(own, body);
  return dispatching([own]) as never;
};

/** @internal The body runs in a scope. */
export const operator = <Text extends string>(name: string, text: Text): Definer<OneLine<Text>> => (body) =>
  declared(name, text)((bound) => local(() => body(bound)));

/** @internal A call goes to the first that it fits. */
export const overloaded = <All extends Declared<string>[]>(...all: All): Operator<All[number]["signatures"][number]["text"]> =>
  dispatching(all.flatMap((one) => one.signatures)) as never;

/** A class whose constructor has this signature. Arguments go by position, or by name in a last object. */
export interface Constructor<Text extends string, Instance> {
  new (...given: Call<Text>): Instance;
  readonly signature: Signature<Text>;
}
