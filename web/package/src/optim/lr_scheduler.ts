// PyTorch's schedules. As there, most change the rate that they find, so several can act on one optimizer.
import type { Constructor } from "../operator.js";
import { check } from "../shapes.js";
import { defineType, isPlain, signature, signatures } from "../signature.js";
import type { Bound, Call, OneLine } from "../signature_types.js";
import type { Group, Optimizer } from "./optimizer.js";

/** Plain data, which JSON can hold. */
export interface SchedulerState {
  last_epoch: number;
  [field: string]: unknown;
}

declare module "../signature_types.js" {
  interface Types {
    LRScheduler: LRScheduler;
    SchedulerState: SchedulerState;
  }
}
defineType("LRScheduler", (x) => x instanceof LRScheduler);
defineType("SchedulerState", (x) => isPlain(x) && Number.isInteger(x.last_epoch) && Array.isArray(x._last_lr));

const METHODS = signatures({ step: "()", get_last_lr: "()", state_dict: "()", load_state_dict: "(state_dict: SchedulerState)" });

const isData = (value: unknown): boolean => (Array.isArray(value) ? value.every(isData) : !(value instanceof Object));

/** What all schedulers share. */
export class Scheduler {
  /** @internal */
  static readonly methods = METHODS;

  readonly optimizer: Optimizer;
  /** How many steps have been taken. */
  last_epoch = 0;
  private _last_lr: number[];

  /** @internal Each argument becomes a field. */
  constructor(fields: { optimizer: Optimizer }) {
    Object.assign(this, fields);
    this.optimizer = fields.optimizer;
    this._last_lr = this.optimizer.param_groups.map(({ lr }) => lr);
  }

  /** The rate of each group. */
  get_last_lr(...given: Call<typeof METHODS.get_last_lr.text>): number[] {
    METHODS.get_last_lr.bind(given);
    return [...this._last_lr];
  }

  state_dict(...given: Call<typeof METHODS.state_dict.text>): SchedulerState {
    METHODS.state_dict.bind(given);
    return structuredClone(Object.fromEntries(Object.entries(this).filter(([, value]) => isData(value)))) as SchedulerState;
  }

  /** It also gives the optimizer the rates that it had then. */
  load_state_dict(...given: Call<typeof METHODS.load_state_dict.text>): void {
    const state = METHODS.load_state_dict.bind(given).state_dict, rates = state._last_lr as number[], own = Object.keys(this.state_dict());
    check(`${Object.keys(state).sort()}` === `${own.sort()}` && rates.length === this.optimizer.param_groups.length, () =>
      `The state is another scheduler's: it has ${Object.keys(state).join(", ")}, and ${rates.length} groups.`);
    Object.assign(this, structuredClone(state));
    this.setRates((_, i) => rates[i]);
  }

  /** @internal */
  setRates(rate: (lr: number, group: number) => number): void {
    this._last_lr = this.optimizer.param_groups.map((group, i) => (group.lr = rate(group.lr, i)));
  }
}

/** A schedule that follows the count of steps. */
export class LRScheduler extends Scheduler {
  base_lrs: number[] = this.optimizer.param_groups.map((group) => (group.initial_lr ??= group.lr));

  /** Call it after the optimizer's step. */
  step(...given: Call<typeof METHODS.step.text>): void {
    METHODS.step.bind(given);
    this.moveTo(this.last_epoch + 1);
  }

  /** @internal */
  moveTo(epoch: number): void {
    this.last_epoch = epoch;
    this.setRates((lr, group) => this.rate(lr, group));
  }

  /** @internal A group's next rate. */
  declare rate: (lr: number, group: number) => number;
}

type Schedule<Text extends string> = LRScheduler & Bound<OneLine<Text>>;

function scheduler<Text extends string>(
  name: string, text: Text, rate: (self: Schedule<Text>, lr: number, group: number) => number,
): Constructor<OneLine<Text>, Schedule<Text>> {
  const own = signature(name, text);
  return class extends LRScheduler {
    static readonly signature = own;

    constructor(...given: Call<OneLine<Text>>) {
      super(own.bind(given) as never);
      this.rate = (lr, group) => rate(this as never, lr, group);
      this.moveTo(0);
    }
  } as never;
}

function ofGroup<Value>(values: Value | readonly Value[], group: number, { optimizer }: Scheduler): Value {
  if (!Array.isArray(values)) return values as Value;
  check(values.length === optimizer.param_groups.length, () => `There are ${optimizer.param_groups.length} groups, not ${values.length}.`);
  return values[group];
}

function positive(value: number, name: string): number {
  check(value > 0, () => `${name} must be positive, not ${value}.`);
  return value;
}

/** From `start` to `end` along half a cosine, as `progress` goes from 0 to 1. */
const annealed = (start: number, end: number, progress: number): number => end + ((start - end) * (1 + Math.cos(Math.PI * progress))) / 2;

/** `lr_lambda` turns the count of steps into a factor of the first rate. */
export class LambdaLR extends scheduler("LambdaLR", "(optimizer: Optimizer, lr_lambda: Function | Function[], last_epoch = -1)", (self, _, group) => {
  const factor = ofGroup(self.lr_lambda, group, self)(self.last_epoch);
  if (typeof factor !== "number") throw new TypeError(`lr_lambda must return a number, not ${factor}.`);
  return self.base_lrs[group] * factor;
}) {}

export class StepLR extends scheduler("StepLR", "(optimizer: Optimizer, step_size: int, gamma: number = 0.1, last_epoch = -1)",
  ({ last_epoch, step_size, gamma }, lr) => (last_epoch % positive(step_size, "step_size") === 0 && last_epoch > 0 ? lr * gamma : lr)) {}

export class MultiStepLR extends scheduler("MultiStepLR", "(optimizer: Optimizer, milestones: int[], gamma: number = 0.1, last_epoch = -1)",
  ({ last_epoch, milestones, gamma }, lr) => lr * gamma ** milestones.filter((milestone) => milestone === last_epoch).length) {}

export class ExponentialLR extends scheduler("ExponentialLR", "(optimizer: Optimizer, gamma: number, last_epoch = -1)",
  ({ last_epoch, gamma }, lr) => (last_epoch > 0 ? lr * gamma : lr)) {}

export class ConstantLR extends scheduler("ConstantLR", `(optimizer: Optimizer, factor: number = 0.3333333333333333, total_iters: int = 5,
  last_epoch = -1)`, ({ last_epoch, factor, total_iters }, lr) =>
  last_epoch === 0 ? lr * positive(factor, "factor") : last_epoch === total_iters ? lr / factor : lr) {}

export class LinearLR extends scheduler("LinearLR", `(optimizer: Optimizer, start_factor: number = 0.3333333333333333, end_factor: number = 1,
  total_iters: int = 5, last_epoch = -1)`, ({ last_epoch, start_factor, end_factor, total_iters }, lr) => {
  if (last_epoch === 0) return lr * positive(start_factor, "start_factor");
  const rise = end_factor - start_factor;
  return last_epoch > total_iters ? lr : lr * (1 + rise / (total_iters * start_factor + (last_epoch - 1) * rise));
}) {}

export class CosineAnnealingLR extends scheduler("CosineAnnealingLR", "(optimizer: Optimizer, T_max: int, eta_min: number = 0, last_epoch = -1)",
  ({ last_epoch, T_max, eta_min, base_lrs }, lr, group) => {
    const height = (epoch: number) => annealed(1, 0, epoch / T_max);
    positive(T_max, "T_max");
    if (last_epoch === 0) return lr;
    // From the lowest point no ratio leads on.
    if ((last_epoch - 1) % (2 * T_max) === T_max) return lr + (base_lrs[group] - eta_min) * height(last_epoch);
    return eta_min + ((lr - eta_min) * height(last_epoch)) / height(last_epoch - 1);
  }) {}

export class CosineAnnealingWarmRestarts extends scheduler("CosineAnnealingWarmRestarts", `(optimizer: Optimizer, T_0: int, T_mult: int = 1,
  eta_min: number = 0, last_epoch = -1)`, ({ last_epoch, T_0, T_mult, eta_min, base_lrs }, _, group) => {
  let length = positive(T_0, "T_0"), place = positive(T_mult, "T_mult") === 1 ? last_epoch % length : last_epoch;
  for (; place >= length; length *= T_mult) place -= length;
  return annealed(base_lrs[group], eta_min, place / length);
}) {}

/** With `cycle_momentum`, it also moves the momentum, or Adam's first beta, against the rate. */
export class OneCycleLR extends scheduler("OneCycleLR", `(optimizer: Optimizer, max_lr: number | number[], total_steps: int = null,
  epochs: int = null, steps_per_epoch: int = null, pct_start: number = 0.3, anneal_strategy: 'cos' | 'linear' = 'cos',
  cycle_momentum: boolean = true, base_momentum: number | number[] = 0.85, max_momentum: number | number[] = 0.95,
  div_factor: number = 25, final_div_factor: number = 10000, three_phase = false, last_epoch = -1)`, (self, _, group) => {
  const { last_epoch: step, pct_start, anneal_strategy, div_factor } = self;
  const own = (values: number | readonly number[]) => ofGroup(values, group, self);
  const total = positive(self.total_steps ?? (self.epochs ?? 0) * (self.steps_per_epoch ?? 0), "total_steps, or epochs times steps_per_epoch,");
  check(step <= total, () => `The cycle has only ${total} steps.`);
  const peak = pct_start * total - 1, rises = step <= peak, progress = rises ? step / peak : (step - peak) / (total - 1 - peak);
  const along = (first: number, middle: number, last: number) => {
    const [start, end] = rises ? [first, middle] : [middle, last];
    return anneal_strategy === "cos" ? annealed(start, end, progress) : start + (end - start) * progress;
  };
  if (self.cycle_momentum) {
    const options: Group<{ lr: number; betas?: number[]; momentum?: number }> = self.optimizer.param_groups[group];
    const momentum = along(own(self.max_momentum), own(self.base_momentum), own(self.max_momentum));
    Object.assign(options, options.betas ? { betas: [momentum, options.betas[1]] } : { momentum });
  }
  return along(own(self.max_lr) / div_factor, own(self.max_lr), own(self.max_lr) / div_factor / self.final_div_factor);
}) {
  load_state_dict(...given: Call<typeof METHODS.load_state_dict.text>): void {
    super.load_state_dict(...given);
    this.moveTo(this.last_epoch);
  }
}

/** Each scheduler takes over at its milestone, and starts from the first rate. */
export class SequentialLR extends scheduler("SequentialLR",
  "(optimizer: Optimizer, schedulers: LRScheduler[], milestones: int[], last_epoch = -1)",
  ({ optimizer, schedulers, milestones, last_epoch, base_lrs }, lr, group) => {
    check(schedulers.length === milestones.length + 1 && schedulers.every((one) => one.optimizer === optimizer), () =>
      "SequentialLR needs one more scheduler than milestones, and all for its optimizer.");
    const passed = milestones.filter((milestone) => milestone <= last_epoch), current = schedulers[passed.length];
    current.last_epoch = last_epoch - (passed.at(-1) ?? 0);
    return current.rate(current.last_epoch === 0 ? base_lrs[group] : lr, group);
  }) {}

const PLATEAU = signature("ReduceLROnPlateau", `(optimizer: Optimizer, mode: 'min' | 'max' = 'min', factor: number = 0.1, patience: int = 10,
  threshold: number = 0.0001, threshold_mode: 'rel' | 'abs' = 'rel', cooldown: int = 0, min_lr: number | number[] = 0, eps: number = 1e-8)`);
const REPORT = signature("step", "(metrics: number)");

export interface ReduceLROnPlateau extends Omit<Bound<typeof PLATEAU.text>, "optimizer"> {}

/** Lowers the rate when a measure has not improved for `patience` steps. */
export class ReduceLROnPlateau extends Scheduler {
  static readonly signature = PLATEAU;

  /** Null until there is one. */
  best: number | null = null;
  num_bad_epochs = 0;
  cooldown_counter = 0;

  constructor(...given: Call<typeof PLATEAU.text>) {
    super(PLATEAU.bind(given));
    check(this.factor < 1, () => `factor must be below 1, not ${this.factor}.`);
  }

  step(...given: Call<typeof REPORT.text>): void {
    const { metrics } = REPORT.bind(given), sign = this.mode === "min" ? -1 : 1, best = this.best ?? -sign * Infinity;
    const goal = this.threshold_mode === "rel" ? best * (1 + sign * this.threshold) : best + sign * this.threshold;
    if (sign * metrics > sign * goal) [this.best, this.num_bad_epochs] = [metrics, 0];
    else ++this.num_bad_epochs;
    if (this.cooldown_counter > 0) [this.cooldown_counter, this.num_bad_epochs] = [this.cooldown_counter - 1, 0];
    const lowers = this.num_bad_epochs > this.patience;
    if (lowers) [this.cooldown_counter, this.num_bad_epochs] = [this.cooldown, 0];
    ++this.last_epoch;
    this.setRates((lr, group) => {
      const lower = Math.max(lr * this.factor, ofGroup(this.min_lr, group, this));
      return lowers && lr - lower > this.eps ? lower : lr;
    });
  }
}
