import { core } from "./device.js";
import { isPlain } from "./signature.js";
import { Tensor } from "./tensor.js";

/** Something that shows a tensor in another way, and that scopes free as they would that tensor. */
export class Wrapper {
  /** @internal */
  readonly wrapped: Tensor;

  /** @internal */
  constructor(wrapped: Tensor) {
    this.wrapped = wrapped;
  }

  keep(): this {
    this.wrapped.keep();
    return this;
  }

  dispose(): void {
    this.wrapped.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

function visitTensors(value: unknown, visit: (tensor: Tensor) => void): void {
  if (value instanceof Tensor) return visit(value);
  if (value instanceof Wrapper) return visit(value.wrapped);
  const parts = value instanceof Map || value instanceof Set ? value.values() : Array.isArray(value) || isPlain(value) ? Object.values(value) : [];
  for (const part of parts) visitTensors(part, visit);
}

/** @internal The library's own scope, which leaves a returned gradient to its tensor. */
export function local<Result>(work: () => Result): Result {
  const { exports } = core(), outer = Tensor.scope, made = (Tensor.scope = new Set());
  exports.hold();
  try {
    const result = work();
    if (result instanceof Promise) throw new TypeError("A scope cannot await. Return a tensor from it, and read that.");
    visitTensors(result, (tensor) => made.delete(tensor) && tensor.belongTo(outer));
    return result;
  } finally {
    Tensor.scope = outer;
    for (const tensor of made) tensor.abandon();
    exports.let_go();
  }
}

/**
 * Frees the tensors that `work` makes, but for those that it keeps or returns, alone or in arrays, objects, maps and sets.
 * Operations whose results are freed like this can be fused.
 */
export function scope<Result>(work: () => Result, ...none: []): Result {
  if (typeof work !== "function" || none.length > 0) throw new TypeError("scope takes one function: scope(() => ...).");
  return local(() => {
    const result = work();
    visitTensors(result, (tensor) => tensor.claimFor(Tensor.scope));
    return result;
  });
}
