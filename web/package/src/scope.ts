import { core } from "./device.js";
import { Tensor } from "./tensor.js";

function tensorsIn(value: unknown): Tensor[] {
  if (value instanceof Tensor) return [value];
  const isPlain = Array.isArray(value) || (value instanceof Object && Object.getPrototypeOf(value) === Object.prototype);
  return isPlain ? Object.values(value).flatMap(tensorsIn) : [];
}

/**
 * Frees the tensors that `work` makes, but for those that it returns, alone or in arrays and objects, or keeps.
 * Operations whose results are freed like this can be fused.
 */
export function scope<Result>(work: () => Result): Result {
  const { exports } = core(), outer = Tensor.scope, made = (Tensor.scope = new Set());
  exports.hold();
  try {
    const result = work();
    if (result instanceof Promise) throw new TypeError("A scope cannot await. Return a tensor from it, and read that.");
    for (const tensor of tensorsIn(result)) if (made.delete(tensor)) tensor.belongTo(outer);
    return result;
  } finally {
    Tensor.scope = outer;
    for (const tensor of made) tensor.dispose();
    exports.let_go();
  }
}

/** The same function, run in a scope. */
export function scoped<Inputs extends unknown[], Result>(work: (...inputs: Inputs) => Result): (...inputs: Inputs) => Result {
  return (...inputs) => scope(() => work(...inputs));
}
