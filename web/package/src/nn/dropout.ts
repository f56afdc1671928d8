import { derived } from "../autograd.js";
import { core } from "../device.js";
import { floats } from "../dtypes.js";
import { operator } from "../operator.js";
import { nextStream } from "../random.js";
import { check } from "../shapes.js";
import { Tensor } from "../tensor.js";
import { applied } from "./activations.js";

function dropped(x: Tensor, p: number): Tensor {
  const out = Tensor.empty(x.shape, floats(x.dtype)), mask = Tensor.empty(x.shape, "bool");
  core().call("dropout", out, mask, nextStream(), x, 1 - p);
  return derived(out, [x, [mask], (g, kept: Tensor) => g.mul(kept).mul(p === 1 ? 0 : 1 / (1 - p))]);
}

const dropping = (name: string, drop: (x: Tensor, p: number) => Tensor) =>
  operator(name, "(input: Tensor, p: number = 0.5, training: boolean = true, inplace: boolean = false) => Tensor")(
    ({ p, training, ...given }) => {
      check(p >= 0 && p <= 1, () => `A probability lies between 0 and 1, unlike ${p}.`);
      if (training && p > 0) return applied(given, (x) => drop(x, p));
      return given.inplace ? given.input : given.input.positive();
    });

export const dropout = dropping("dropout", dropped);
/** Drops whole channels. */
export const dropout2d = dropping("dropout2d", (x, p) => x.mul(dropped(x.new_ones(x.shape.map((size, axis) => (axis < 2 ? size : 1))), p)));
