// Losses as modules. Each passes its arguments on to its function.
import type { Constructor } from "../operator.js";
import { signature } from "../signature.js";
import type { Bound, OneLine } from "../signature_types.js";
import type { Tensor } from "../tensor.js";
import * as F from "./functional.js";
import { fieldsOf, layer } from "./layer.js";
import type { Configured } from "./layer.js";
import { DIVERGENCE, LABELS, OLD_AND_NEW, REDUCTION } from "./losses.js";

const PAIR = signature("forward", "(input: Tensor, target: Tensor)");

function criterion<Text extends string>(
  name: string, text: Text, loss: (named: Bound<OneLine<Text>> & { input: Tensor; target: Tensor }) => Tensor,
): Constructor<OneLine<Text>, Configured<OneLine<Text>> & { forward(input: Tensor, target: Tensor): Tensor }> {
  return class extends (layer(name, text) as unknown as new () => Configured<"()">) {
    forward(...given: [input: Tensor, target: Tensor]): Tensor {
      return loss({ ...fieldsOf(this), ...PAIR.bind(given) } as never);
    }
  } as never;
}

export class MSELoss extends criterion("MSELoss", `(${OLD_AND_NEW})`, (named) => F.mse_loss(named)) {}
export class L1Loss extends criterion("L1Loss", `(${OLD_AND_NEW})`, (named) => F.l1_loss(named)) {}
export class SmoothL1Loss extends criterion("SmoothL1Loss", `(${OLD_AND_NEW}, beta: number = 1)`, (named) => F.smooth_l1_loss(named)) {}
export class HuberLoss extends criterion("HuberLoss", `(${REDUCTION}, delta: number = 1)`, (named) => F.huber_loss(named)) {}
export class KLDivLoss extends criterion("KLDivLoss", `(${DIVERGENCE})`, (named) => F.kl_div(named)) {}
export class NLLLoss extends criterion("NLLLoss", `(${LABELS})`, (named) => F.nll_loss(named)) {}
export class CrossEntropyLoss extends criterion("CrossEntropyLoss", `(${LABELS}, label_smoothing: number = 0)`, (named) =>
  F.cross_entropy(named)) {}
export class BCELoss extends criterion("BCELoss", `(weight: Tensor = null, ${OLD_AND_NEW})`, (named) => F.binary_cross_entropy(named)) {}
export class BCEWithLogitsLoss extends criterion("BCEWithLogitsLoss", `(weight: Tensor = null, ${OLD_AND_NEW}, pos_weight: Tensor = null)`,
  (named) => F.binary_cross_entropy_with_logits(named)) {}
