import { core } from "./device.js";
import { zeros_like } from "./factories.js";
import { check } from "./shapes.js";
import { Tensor } from "./tensor.js";

/** Parameters with options of their own. Change `lr` here to follow a schedule. */
export type Group<Options> = Options & { params: Tensor[] };
type Given<Options> = Iterable<Tensor> | Iterable<Group<Partial<Options>>>;

interface State {
  step: number;
  moments: Tensor[];
}

abstract class Optimizer<Options extends { lr: number; weight_decay: number }> {
  readonly param_groups: Group<Options>[];
  private readonly state = new Map<Tensor, State>();

  constructor(parameters: Given<Options>, defaults: Options, options: Partial<Options>) {
    const listed = [...parameters];
    check(listed.length > 0, () => "An optimizer needs parameters.");
    const groups = listed[0] instanceof Tensor ? [{ params: listed as Tensor[] }] : (listed as Group<Partial<Options>>[]);
    this.param_groups = groups.map((group) => ({ ...defaults, ...options, ...group }));
    for (const group of this.param_groups) {
      for (const name of Object.keys(group)) check(name === "params" || name in defaults, () => `There is no option "${name}".`);
      check(group.lr >= 0 && group.weight_decay >= 0, () => "The learning rate and the weight decay must be numbers from 0.");
    }
  }

  zero_grad(): void {
    for (const { params } of this.param_groups) for (const parameter of params) parameter.grad = null;
  }

  /** It is one launch for each parameter that has a gradient. */
  step(): void {
    for (const group of this.param_groups) {
      for (const parameter of group.params) {
        if (!parameter.grad) continue;
        const state = this.state.get(parameter) ?? { step: 0, moments: [] };
        const moment = (i: number) => (state.moments[i] ??= zeros_like(parameter).keep());
        this.state.set(parameter, state);
        this.update(parameter, group, ++state.step, moment);
        ++parameter.storage.version;
      }
    }
  }

  dispose(): void {
    for (const { moments } of this.state.values()) for (const moment of moments) moment.dispose();
    this.state.clear();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  protected abstract update(parameter: Tensor, options: Options, step: number, moment: (i: number) => Tensor): void;
}

export interface SGDOptions {
  lr: number;
  momentum: number;
  weight_decay: number;
  nesterov: boolean;
}

export class SGD extends Optimizer<SGDOptions> {
  constructor(parameters: Given<SGDOptions>, options: Partial<SGDOptions> = {}) {
    super(parameters, { lr: 1e-3, momentum: 0, weight_decay: 0, nesterov: false }, options);
  }

  // The velocity starts as zeros, so the first step needs no kernel of its own.
  protected update(parameter: Tensor, options: SGDOptions, _: number, moment: (i: number) => Tensor): void {
    const { lr, weight_decay, momentum, nesterov } = options;
    core().call("sgd", parameter, parameter.grad, momentum ? moment(0) : null, lr, weight_decay, momentum, nesterov);
  }
}

export interface AdamOptions {
  lr: number;
  betas: [number, number];
  eps: number;
  weight_decay: number;
  decoupled_weight_decay: boolean;
}

export class Adam extends Optimizer<AdamOptions> {
  constructor(parameters: Given<AdamOptions>, options: Partial<AdamOptions> = {}) {
    super(parameters, { lr: 1e-3, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0, decoupled_weight_decay: false }, options);
  }

  protected update(parameter: Tensor, options: AdamOptions, step: number, moment: (i: number) => Tensor): void {
    const { lr, weight_decay, betas, eps, decoupled_weight_decay } = options;
    core().call("adam", parameter, parameter.grad, moment(0), moment(1), step, lr, weight_decay, ...betas, eps, decoupled_weight_decay);
  }
}

export class AdamW extends Adam {
  constructor(parameters: Given<AdamOptions>, options: Partial<AdamOptions> = {}) {
    super(parameters, { weight_decay: 0.01, decoupled_weight_decay: true, ...options });
  }
}
