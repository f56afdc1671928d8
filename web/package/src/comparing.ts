// Comparisons of whole tensors, which wait for their answer.
import { declared } from "./operator.js";
import { CLOSE, isclose } from "./pointwise.js";
import { local } from "./scope.js";
import * as shapes from "./shapes.js";
import type { Tensor } from "./tensor.js";

const holdsEverywhere = (condition: () => Tensor): Promise<boolean> => local(() => [condition().all().item()])[0].then(Boolean);

export const allclose = declared("allclose", `${CLOSE} => Promise<boolean>`)((given) => holdsEverywhere(() => isclose(given)));
export const equal = declared("equal", "(input: Tensor, other: Tensor) => Promise<boolean>")(async ({ input, other }) =>
  shapes.equal(input.shape, other.shape) && holdsEverywhere(() => input.eq(other)));
