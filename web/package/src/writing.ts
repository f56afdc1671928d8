// What every change in place must check, and tell autograd.
import { derived, isTracked } from "./autograd.js";
import { core } from "./device.js";
import { DTYPES } from "./dtypes.js";
import { local } from "./scope.js";
import { broadcast, check, equal } from "./shapes.js";
import type { Tensor } from "./tensor.js";

/** `x`, and the tensors that would be the same object in PyTorch, such as the input of `contiguous` or of an idle dropout. */
function aliasesOf(x: Tensor): Tensor[] {
  const aliases = [x];
  for (let one = x.original; one && !one.is_disposed && one.storage === x.storage && one.is_leaf === x.is_leaf; one = one.original)
    aliases.push(one);
  return aliases;
}

/**
 * Gives `x` the values of `compute`, which must make a new tensor. Fusion removes that again. Where autograd does not watch,
 * `directly` writes them instead.
 */
export function overwrite(x: Tensor, operands: unknown[], compute: (old: Tensor) => Tensor, directly?: () => void): Tensor {
  const isRecorded = isTracked(x) || operands.some(isTracked), aliases = isRecorded ? aliasesOf(x) : [];
  if (aliases.some((one) => one.requires_grad && one.is_leaf))
    throw new Error("A leaf that requires a gradient can be changed in place only under no_grad.");
  if (isRecorded && x.storage.tensors > aliases.length)
    throw new Error("Autograd cannot follow a change in place to a tensor that has views, or is one. Make a new tensor instead.");
  check(x.shape.every((size, axis) => size <= 1 || x.strides[axis] !== 0), () => "An expanded tensor cannot be written to; clone it.");
  local(() => {
    if (directly && !isRecorded) return directly();
    const result = compute(isRecorded ? x.clone() : x);
    check(equal(broadcast(x.shape, result.shape), x.shape), () => `The shape [${result.shape}] does not fit in [${x.shape}].`);
    if (DTYPES[result.dtype].kind > DTYPES[x.dtype].kind) throw new TypeError(`A result of ${result.dtype} cannot go in ${x.dtype}.`);
    core().call("copy", x, result);
    if (!isRecorded) return;
    const { node } = derived(x.laidOut(), [result, [], (grad) => grad], [x, [], (grad) => grad.new_zeros(grad.shape)]);
    for (const one of aliases) one.node = node;
  });
  ++x.storage.version;
  return x;
}
