import { no_grad } from "../autograd.js";
import { scope } from "../scope.js";
import { equal } from "../shapes.js";
import { Tensor } from "../tensor.js";

export type StateDict = Record<string, Tensor>;

const parameters = new WeakSet<Tensor>();

/** Marks a tensor as something that a module learns. No scope frees it. */
export function Parameter(initial: Tensor): Tensor {
  const parameter = initial.detach().keep().requires_grad_();
  parameters.add(parameter);
  return parameter;
}

/** Its fields that are modules, tensors or arrays of them are found by name. Tensors that are no `Parameter` are buffers. */
export abstract class Module {
  training = true;

  /** A subclass defines `forward`. This runs it in a scope. */
  call<Self extends { forward(...inputs: never[]): unknown }>(this: Self, ...inputs: Parameters<Self["forward"]>): ReturnType<Self["forward"]> {
    return scope(() => this.forward(...(inputs as never[]))) as ReturnType<Self["forward"]>;
  }

  /** The tensors themselves, so they must not be disposed. */
  state_dict(): StateDict {
    return Object.fromEntries([...parts(this)].filter((entry): entry is [string, Tensor] => entry[1] instanceof Tensor));
  }

  named_parameters(): [string, Tensor][] {
    const seen = new Set<Tensor>();
    return Object.entries(this.state_dict()).filter(([, x]) => parameters.has(x) && !seen.has(x) && seen.add(x));
  }

  parameters(): Tensor[] {
    return this.named_parameters().map(([, parameter]) => parameter);
  }

  /** Copies the values, and casts them. If it throws, it has changed nothing. */
  load_state_dict(state: StateDict, { strict = true } = {}): { missing_keys: string[]; unexpected_keys: string[] } {
    const own = this.state_dict(), shared = Object.keys(own).filter((name) => Object.hasOwn(state, name));
    const [missing_keys, unexpected_keys] = [own, state].map((side) => Object.keys(side).filter((name) => !shared.includes(name)));
    const faults = shared
      .filter((name) => !equal(own[name].shape, state[name].shape) || state[name].is_disposed)
      .map((name) => `${name} must be a tensor of [${own[name].shape}], not ${state[name].is_disposed ? "a freed one" : `[${state[name].shape}]`}`);
    if (strict) faults.push(...missing_keys.map((name) => `${name} is missing`), ...unexpected_keys.map((name) => `${name} is unexpected`));
    if (faults.length > 0) throw new Error(`The state is another model's: ${faults.join("; ")}.`);
    no_grad(() => shared.forEach((name) => own[name].copy_(state[name])));
    return { missing_keys, unexpected_keys };
  }

  train(mode = true): this {
    for (const [, part] of parts(this)) if (part instanceof Module) part.training = mode;
    return this;
  }

  eval(): this {
    return this.train(false);
  }

  zero_grad(): void {
    for (const parameter of this.parameters()) parameter.grad = null;
  }

  dispose(): void {
    for (const tensor of Object.values(this.state_dict())) tensor.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

function* parts(value: unknown, name = "", outer: unknown[] = []): Generator<[string, Module | Tensor]> {
  if (value instanceof Tensor || value instanceof Module) yield [name, value];
  if (!(value instanceof Module || Array.isArray(value)) || outer.includes(value)) return;
  for (const [key, part] of Object.entries(value)) yield* parts(part, name ? `${name}.${key}` : key, [...outer, value]);
}
