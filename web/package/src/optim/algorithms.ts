import { core } from "../device.js";
import { zeros_like } from "../factories.js";
import type { Constructor } from "../operator.js";
import { check } from "../shapes.js";
import { signature } from "../signature.js";
import type { Bound, OneLine } from "../signature_types.js";
import type { Tensor } from "../tensor.js";
import { Optimizer } from "./optimizer.js";
import type { Algorithm, State } from "./optimizer.js";

export type OptionsOf<Text> = Omit<Bound<Text>, "params"> & { lr: number };
type Rules<Text extends string> = Omit<Algorithm<OptionsOf<OneLine<Text>>>, "signature">;

function optimizer<Text extends string>(
  name: string, text: Text, rules: Rules<Text>,
): Constructor<OneLine<Text>, Optimizer<OptionsOf<OneLine<Text>>>> {
  const own = signature(name, text);
  return class extends Optimizer<OptionsOf<OneLine<Text>>> {
    static readonly signature = own;

    constructor(...given: unknown[]) {
      super({ signature: own as never, ...rules }, given as never);
    }
  };
}

/** One of the state's tensors, which starts as zeros. It follows a cast of its parameter. */
function moment(state: State, name: string, parameter: Tensor): Tensor {
  const tensor = (state[name] ??= zeros_like(parameter).keep()) as Tensor;
  if (tensor.dtype !== parameter.dtype) tensor.become(tensor.to(parameter.dtype));
  return tensor;
}

const counted = (state: State): number => (state.step = ((state.step as number | undefined) ?? 0) + 1);

/** A step is one launch for each parameter. */
export class SGD extends optimizer("SGD", `(params: Params, lr: number = 0.001, momentum: number = 0, dampening: number = 0,
  weight_decay: number = 0, nesterov: boolean = false, *, maximize: boolean = false)`, {
  validate: ({ nesterov, momentum, dampening }) =>
    check(!nesterov || (momentum > 0 && dampening === 0), () => "nesterov needs a momentum, and no dampening."),
  update(parameter, gradient, { lr, momentum, dampening, weight_decay, nesterov, maximize }, state) {
    // The velocity starts as zeros, so only with dampening does the first step need a kernel of its own.
    const isFirst = dampening !== 0 && !state.momentum_buffer, velocity = momentum ? moment(state, "momentum_buffer", parameter) : null;
    core().call("sgd", parameter, gradient, velocity, lr, weight_decay, maximize, momentum, dampening, nesterov, isFirst);
  },
}) {}

const ADAM = `(params: Params, lr: number = 0.001, betas: number[] = [0.9,0.999], eps: number = 1e-8, weight_decay: number = 0,
  amsgrad: boolean = false, *, maximize: boolean = false, decoupled_weight_decay: boolean = false)`;

const ADAM_RULES: Rules<typeof ADAM> = {
  validate: ({ betas }) => check(betas.length === 2 && betas.every((x) => x >= 0 && x < 1), () =>
    `betas are two numbers from 0 to below 1, not [${betas}].`),
  update(parameter, gradient, { lr, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay }, state) {
    const step = counted(state), moments = ["exp_avg", "exp_avg_sq"].map((name) => moment(state, name, parameter));
    const peak = amsgrad ? moment(state, "max_exp_avg_sq", parameter) : null;
    core().call("adam", parameter, gradient, ...moments, peak, step, lr, weight_decay, maximize, ...betas, eps, decoupled_weight_decay);
  },
};

/** A step is one launch for each parameter. */
export class Adam extends optimizer("Adam", ADAM, ADAM_RULES) {}

/** A step is one launch for each parameter. */
export class AdamW extends optimizer("AdamW", `(params: Params, lr: number = 0.001, betas: number[] = [0.9,0.999], eps: number = 1e-8,
  weight_decay: number = 0.01, amsgrad: boolean = false, *, maximize: boolean = false, decoupled_weight_decay: boolean = true)`, ADAM_RULES) {}

export class RMSprop extends optimizer("RMSprop", `(params: Params, lr: number = 0.01, alpha: number = 0.99, eps: number = 1e-8,
  weight_decay: number = 0, momentum: number = 0, centered: boolean = false, *, maximize: boolean = false)`, {
  validate: ({ alpha }) => check(alpha <= 1, () => `alpha lies between 0 and 1, unlike ${alpha}.`),
  update(parameter, gradient, { lr, alpha, eps, weight_decay, momentum, centered, maximize }, state) {
    counted(state);
    const signed = maximize ? gradient.neg() : gradient, slope = weight_decay ? signed.add(parameter, { alpha: weight_decay }) : signed;
    const squares = moment(state, "square_avg", parameter).mul_(alpha).addcmul_(slope, slope, { value: 1 - alpha });
    const spread = centered ? squares.sub(moment(state, "grad_avg", parameter).lerp_(slope, 1 - alpha).square()) : squares;
    const change = slope.div(spread.sqrt().add(eps));
    parameter.sub_(momentum ? moment(state, "momentum_buffer", parameter).mul_(momentum).add_(change) : change, { alpha: lr });
  },
}) {}
