import { scope } from "../scope.js";
import { check, range } from "../shapes.js";
import { described, isIterable, isPlain, signature } from "../signature.js";
import type { Tensor } from "../tensor.js";
import { sole } from "./layer.js";
import type { Layer } from "./layer.js";
import { Module } from "./module.js";
import type { UntypedModule } from "./module.js";

const APPEND = signature("append", "(module: Module)"), SEQUENTIAL = signature("Sequential", "(...modules: Module[])");

/** Holds modules under the names 0, 1 and so on. */
export class ModuleList<Item extends Module = Layer> extends Module {
  [index: number]: Item;
  length = 0;

  constructor(modules: Iterable<Item> | null = null, ...none: []) {
    super();
    if (!isIterable(modules ?? []) || none.length > 0) throw new TypeError(`ModuleList takes one array of modules, not ${described(modules)}.`);
    this.extend(modules ?? []);
  }

  append(module: Item, ...none: []): this {
    this[this.length] = APPEND.bind([module, ...none]).module as Item;
    ++this.length;
    return this;
  }

  extend(modules: Iterable<Item>): this {
    for (const module of modules) this.append(module);
    return this;
  }

  /** A negative index counts from the end. */
  at(index: number): Item | undefined {
    return [...this].at(index);
  }

  [Symbol.iterator](): Iterator<Item> {
    return range(this.length).map((i) => this[i]).values();
  }
}

/** Runs its layers one after another. They are given one by one, or in an array. */
export class Sequential extends ModuleList {
  constructor(...layers: (Layer | UntypedModule)[] | [layers: readonly (Layer | UntypedModule)[]]) {
    super(SEQUENTIAL.bind(layers as Layer[]).modules as Layer[]);
  }

  forward(...given: [input: Tensor]): Tensor {
    return scope(() => [...this].reduce((x, layer) => layer.call(x), sole(given)));
  }
}

type Modules = Record<string, Module>;

class Dictionary<Items extends Modules> extends Module {
  constructor(modules: Items | Iterable<readonly [string, Items[string]]> | null = null, ...none: []) {
    super();
    if (none.length > 0) throw new TypeError("ModuleDict takes one object of modules.");
    this.update(modules ?? []);
  }

  update(modules: Modules | Iterable<readonly [string, Module]>): this {
    if (!isPlain(modules) && !isIterable(modules)) throw new TypeError(`ModuleDict takes an object of modules, not ${described(modules)}.`);
    for (const entry of isIterable(modules) ? modules : Object.entries(modules)) {
      if (!(Array.isArray(entry) && entry[1] instanceof Module)) throw new TypeError(`Expected a name and a module, not ${described(entry)}.`);
      const [name, module] = entry;
      check(/^[^.]+$/.test(name) && (!(name in this) || this.keys().includes(name)), () => `A module cannot have the name "${name}".`);
      Object.assign(this, { [name]: module });
    }
    return this;
  }

  items(): [string, Items[keyof Items]][] {
    return Object.entries(this).filter(([, value]) => value instanceof Module);
  }

  keys(): string[] {
    return this.items().map(([name]) => name);
  }

  values(): Items[keyof Items][] {
    return this.items().map(([, module]) => module);
  }
}

export type ModuleDict<Items extends Modules = Record<string, Layer>> = Dictionary<Items> & Items;

/** Holds modules as its fields. It has `keys()`, `values()`, `items()` and `update(modules)`. */
export const ModuleDict = Dictionary as unknown as {
  new <Item extends Module = Layer>(modules?: Iterable<readonly [string, Item]> | null): ModuleDict<Record<string, Item>>;
  new <Items extends Modules>(modules: Items): ModuleDict<Items>;
};
