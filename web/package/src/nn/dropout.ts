import { derived } from "../autograd.js";
import { core } from "../device.js";
import { nextStream } from "../random.js";
import { floats } from "../reductions.js";
import { scoped } from "../scope.js";
import { check } from "../shapes.js";
import { Tensor } from "../tensor.js";

export const dropout = scoped((x: Tensor, p: number = 0.5, training: boolean = true): Tensor => {
  check(p >= 0 && p <= 1, () => `A probability lies between 0 and 1, unlike ${p}.`);
  if (!training || p === 0) return x.positive();
  const out = Tensor.empty(x.shape, floats(x.dtype)), mask = Tensor.empty(x.shape, "bool");
  core().call("dropout", out, mask, nextStream(), x, 1 - p);
  return derived(out, [x, [mask], (g, kept: Tensor) => g.mul(kept).mul(p === 1 ? 0 : 1 / (1 - p))]);
});
