import { no_grad } from "../autograd.js";
import { clearGradients } from "../backward.js";
import { isFloating } from "../dtypes.js";
import type { DType } from "../dtypes.js";
import { local, scope } from "../scope.js";
import { check, equal } from "../shapes.js";
import { defineType, described, isPlain, signature, signatures } from "../signature.js";
import type { Call } from "../signature_types.js";
import { Tensor } from "../tensor.js";
import { isParameter } from "./parameter.js";

export type StateDict = Record<string, Tensor>;
/** A module whose type does not show its `forward`, such as an item of a `Module[]`. */
export type UntypedModule = Module & { forward?: undefined };

declare module "../signature_types.js" {
  interface Types {
    Module: Module;
    StateDict: StateDict | ReadonlyMap<string, Tensor>;
  }
}
defineType("Module", (x) => x instanceof Module);
// An object that has a key "state_dict" names the argument.
defineType("StateDict", (x) => x instanceof Map || (isPlain(x) && !Object.hasOwn(x, "state_dict")));

const METHODS = signatures({
  state_dict: "(*, prefix: string = '')",
  load_state_dict: "(state_dict: StateDict, strict: boolean = true, assign: boolean = false)",
  parameters: "(recurse: boolean = true)",
  buffers: "(recurse: boolean = true)",
  named_parameters: "(prefix: string = '', recurse: boolean = true, remove_duplicate: boolean = true)",
  named_buffers: "(prefix: string = '', recurse: boolean = true, remove_duplicate: boolean = true)",
  modules: "()",
  named_modules: "(memo = null, prefix: string = '', remove_duplicate: boolean = true)",
  children: "()",
  named_children: "()",
  get_submodule: "(target: string)",
  register_buffer: "(name: string, tensor: Tensor | null, persistent: boolean = true)",
  apply: "(fn: Function)",
  to: "(dtype: DType)",
  train: "(mode: boolean = true)",
  eval: "()",
  requires_grad_: "(requires_grad: boolean = true)",
  zero_grad: "(set_to_none: boolean = true)",
});

/**
 * A subclass defines `forward`. Its modules and parameters are found by name: in its fields, and in the arrays, plain objects,
 * maps and sets there. Other tensors in its fields, or in arrays there, are buffers.
 */
export class Module {
  training = true;
  readonly #unsaved = new Set<string>();

  /** @internal */
  static readonly methods = METHODS;

  /** Runs `forward` in a scope. */
  call<Self extends { forward(...inputs: never): unknown }>(this: Self, ...inputs: Parameters<Self["forward"]>): ReturnType<Self["forward"]>;
  /** The type `Module` itself does not say what `forward` takes. Name the result's type if it is no tensor. */
  call<Output = Tensor>(this: UntypedModule, ...inputs: unknown[]): NoInfer<Output>;
  call(this: Module & { forward?: (...inputs: unknown[]) => unknown }, ...inputs: unknown[]): unknown {
    if (typeof this.forward !== "function") throw new TypeError(`${this.constructor.name} has no forward.`);
    return scope(() => this.forward!(...inputs));
  }

  /** The parameters and buffers themselves, so they must not be disposed. */
  state_dict(...given: Call<typeof METHODS.state_dict.text>): StateDict {
    const { prefix } = METHODS.state_dict.bind(given);
    const saved = descendants(this, "").flatMap(([path, module]) =>
      ownTensors(module).filter(([name]) => !module.#unsaved.has(name)).map(([name, x]) => [prefix + joined(path, name), x]));
    return Object.fromEntries(saved);
  }

  /**
   * Copies the values, and casts them. With `assign`, it shares their memory and takes their dtypes instead. A tied weight is
   * needed under only one of its names. If it throws, it has changed nothing.
   */
  load_state_dict(...given: Call<typeof METHODS.load_state_dict.text>): { missing_keys: string[]; unexpected_keys: string[] } {
    const { state_dict, strict, assign } = METHODS.load_state_dict.bind(given);
    const state = new Map(entriesOf(state_dict)) as Map<string, Tensor>, own = new Map(Object.entries(this.state_dict()));
    const pairs = [...own].filter(([name]) => state.has(name)).map(([name, x]) => ({ name, x, source: state.get(name)! }));
    const loaded = new Set(pairs.map(({ x }) => x));
    const missing_keys = [...own].filter(([, x]) => !loaded.has(x)).map(([name]) => name);
    const unexpected_keys = [...state.keys()].filter((name) => !own.has(name));
    const faults = pairs.flatMap(({ name, x, source }) => {
      if (!(source instanceof Tensor && equal(x.shape, source.shape)))
        return `${name} must be a tensor of [${x.shape}], not ${described(source)}`;
      if (assign && x.requires_grad && !isFloating(source.dtype)) return `${name} must be floats, not ${source.dtype}`;
      return source.is_disposed ? `${name} has been freed` : [];
    });
    if (strict) faults.push(...missing_keys.map((name) => `${name} is missing`), ...unexpected_keys.map((name) => `${name} is unexpected`));
    if (faults.length > 0) throw new Error(`The state is another model's: ${faults.join("; ")}.`);
    for (const { x, source } of pairs) no_grad(() => local(() => void (assign ? x.become(source) : x.copy_(source))));
    return { missing_keys, unexpected_keys };
  }

  parameters(...given: Call<typeof METHODS.parameters.text>): Tensor[] {
    return this.named_parameters(METHODS.parameters.bind(given)).map(([, x]) => x);
  }

  buffers(...given: Call<typeof METHODS.buffers.text>): Tensor[] {
    return this.named_buffers(METHODS.buffers.bind(given)).map(([, x]) => x);
  }

  named_parameters(...given: Call<typeof METHODS.named_parameters.text>): [string, Tensor][] {
    return namedTensors(this, METHODS.named_parameters.bind(given)).filter(([, x]) => isParameter(x));
  }

  named_buffers(...given: Call<typeof METHODS.named_buffers.text>): [string, Tensor][] {
    return namedTensors(this, METHODS.named_buffers.bind(given)).filter(([, x]) => !isParameter(x));
  }

  /** This module and all below it. */
  modules(...given: Call<typeof METHODS.modules.text>): Module[] {
    return this.named_modules(METHODS.modules.bind(given)).map(([, module]) => module);
  }

  named_modules(...given: Call<typeof METHODS.named_modules.text>): [string, Module][] {
    const { prefix, remove_duplicate } = METHODS.named_modules.bind(given), all = descendants(this, prefix);
    return remove_duplicate ? unique(all) : all;
  }

  children(...given: Call<typeof METHODS.children.text>): Module[] {
    METHODS.children.bind(given);
    return this.named_children().map(([, child]) => child);
  }

  named_children(...given: Call<typeof METHODS.named_children.text>): [string, Module][] {
    METHODS.named_children.bind(given);
    return unique(ownModules(this));
  }

  /** By a name such as "blocks.0.norm". */
  get_submodule(...given: Call<typeof METHODS.get_submodule.text>): Module {
    const { target } = METHODS.get_submodule.bind(given), found = descendants(this, "").find(([name]) => name === target);
    check(found, () => `There is no module "${target}".`);
    return found[1];
  }

  /** Makes a field that no scope frees. Unless it is persistent, `state_dict` leaves it out. */
  register_buffer(...given: Call<typeof METHODS.register_buffer.text>): void {
    const { name, tensor, persistent } = METHODS.register_buffer.bind(given);
    check(!(name in Module.prototype) && /^[^.]+$/.test(name), () => `A buffer cannot have the name "${name}".`);
    Object.assign(this, { [name]: tensor && tensor.detach().keep() });
    persistent ? this.#unsaved.delete(name) : this.#unsaved.add(name);
  }

  /** Calls `fn` with every module, children first. */
  apply(fn: (module: Module) => unknown, ...none: []): this {
    const visit = METHODS.apply.bind([fn, ...none]).fn, seen = new Set<Module>();
    const descend = (module: Module) => {
      for (const child of module.children()) if (!seen.has(child) && seen.add(child)) descend(child);
      visit(module);
    };
    seen.add(this);
    descend(this);
    return this;
  }

  /** Casts the parameters and buffers that are floats. They stay the same objects. */
  to(...given: Call<typeof METHODS.to.text>): this {
    const { dtype } = METHODS.to.bind(given);
    if (!isFloating(dtype)) throw new TypeError(`A module can be cast only to floats, not to ${dtype}.`);
    for (const x of allTensors(this)) if (isFloating(x.dtype)) no_grad(() => local(() => x.become(x.to(dtype))));
    return this;
  }

  float(...none: []): this {
    return castTo(this, "float32", "float", none);
  }

  half(...none: []): this {
    return castTo(this, "float16", "half", none);
  }

  bfloat16(...none: []): this {
    return castTo(this, "bfloat16", "bfloat16", none);
  }

  train(...given: Call<typeof METHODS.train.text>): this {
    const { mode } = METHODS.train.bind(given);
    // Each child's own `train` runs, since a subclass may override it. A child may lead back here.
    if (switching.has(this)) return this;
    switching.add(this);
    try {
      this.training = mode;
      for (const child of this.children()) child.train(mode);
    } finally {
      switching.delete(this);
    }
    return this;
  }

  eval(...given: Call<typeof METHODS.eval.text>): this {
    METHODS.eval.bind(given);
    return this.train(false);
  }

  requires_grad_(...given: Call<typeof METHODS.requires_grad_.text>): this {
    const { requires_grad } = METHODS.requires_grad_.bind(given);
    for (const parameter of this.parameters()) parameter.requires_grad = requires_grad;
    return this;
  }

  zero_grad(...given: Call<typeof METHODS.zero_grad.text>): void {
    clearGradients(this.parameters(), METHODS.zero_grad.bind(given).set_to_none);
  }

  /** Frees the parameters and buffers. */
  dispose(): void {
    for (const tensor of allTensors(this)) tensor.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

const switching = new Set<Module>();

function castTo<Self extends Module>(module: Self, dtype: DType, name: string, given: []): Self {
  signature(name, "()").bind(given);
  return module.to(dtype);
}

type Entry<Value> = [name: string, value: Value];

const joined = (path: string, name: unknown): string => (path ? `${path}.${name}` : `${name}`);
const entriesOf = (holder: object): Iterable<Entry<unknown>> =>
  holder instanceof Map ? holder : Object.entries(holder instanceof Set ? [...holder] : holder);

function unique<Value>(entries: Entry<Value>[]): Entry<Value>[] {
  const seen = new Set<Value>();
  return entries.filter(([, value]) => !seen.has(value) && seen.add(value));
}

/** Tensors in plain objects, maps and sets count only if they are parameters, so that a cache there is no part of the state. */
function members(holder: object, path = "", takesBuffers = true, outer: object[] = []): Entry<Module | Tensor>[] {
  const found: Entry<Module | Tensor>[] = [];
  for (const [key, value] of entriesOf(holder)) {
    if (typeof value !== "object" || value === null || value === holder || outer.includes(value)) continue;
    if (value instanceof Module || (value instanceof Tensor && (takesBuffers || isParameter(value)))) found.push([joined(path, key), value]);
    else if (Array.isArray(value) || isPlain(value) || value instanceof Map || value instanceof Set)
      found.push(...members(value, joined(path, key), takesBuffers && Array.isArray(value), [...outer, holder]));
  }
  return found;
}

const ownModules = (module: Module): Entry<Module>[] => members(module).filter((entry): entry is Entry<Module> => entry[1] instanceof Module);

/** As in PyTorch, the parameters come first. */
function ownTensors(module: Module): Entry<Tensor>[] {
  const tensors = members(module).filter((entry): entry is Entry<Tensor> => entry[1] instanceof Tensor);
  return tensors.sort(([, a], [, b]) => Number(isParameter(b)) - Number(isParameter(a)));
}

function descendants(module: Module, path: string, outer: Module[] = []): Entry<Module>[] {
  const children = ownModules(module).filter(([, child]) => !outer.includes(child));
  return [[path, module], ...children.flatMap(([name, child]) => descendants(child, joined(path, name), [...outer, module]))];
}

function namedTensors(root: Module, options: { prefix: string; recurse: boolean; remove_duplicate: boolean }): Entry<Tensor>[] {
  const modules: Entry<Module>[] = options.recurse ? descendants(root, options.prefix) : [[options.prefix, root]];
  const all = modules.flatMap(([path, module]) => ownTensors(module).map(([name, x]): Entry<Tensor> => [joined(path, name), x]));
  return options.remove_duplicate ? unique(all) : all;
}

const allTensors = (module: Module): Tensor[] => [...module.parameters(), ...module.buffers()];
