import { enable_grad, no_grad } from "../autograd.js";
import { clearGradients } from "../backward.js";
import { local } from "../scope.js";
import { check, equal } from "../shapes.js";
import { defineType, described, isIterable, isPlain, listOf, signatures } from "../signature.js";
import type { Signature } from "../signature.js";
import type { Call } from "../signature_types.js";
import { Tensor } from "../tensor.js";

/** Parameters with options of their own. */
export type Group<Options> = Options & { params: Tensor[]; initial_lr?: number };
export type GivenGroup<Options = Record<string, unknown>> = Partial<Options> & { params: Tensor | Iterable<Tensor> };

/** What an optimizer remembers of one parameter, under PyTorch's names. */
export type State = Record<string, Tensor | number>;

/** As in PyTorch, parameters are known by their places. */
export interface OptimizerState {
  state: Record<number, State>;
  param_groups: { params: number[]; [option: string]: unknown }[];
}

declare module "../signature_types.js" {
  interface Types {
    /** Tensors, or groups of them with options of their own. */
    Params: Iterable<Tensor> | Iterable<GivenGroup>;
    Group: GivenGroup;
    Optimizer: Optimizer;
    OptimizerState: OptimizerState;
  }
}
defineType("Params", isIterable);
defineType("Group", (x) => isPlain(x) && "params" in x);
defineType("Optimizer", (x) => x instanceof Optimizer);
defineType("OptimizerState", (x) => isPlain(x) && isPlain(x.state) && Array.isArray(x.param_groups));

const METHODS = signatures({
  zero_grad: "(set_to_none: boolean = true)",
  step: "(closure: Function = null)",
  add_param_group: "(param_group: Group)",
  state_dict: "()",
  load_state_dict: "(state_dict: OptimizerState)",
});

/** @internal What sets one optimizer apart. */
export interface Algorithm<Options> {
  signature: Signature;
  /** Throws if the options do not go together. */
  validate(options: Options): void;
  /** Changes the parameter and its state. It runs in a scope, unseen by autograd. */
  update(parameter: Tensor, gradient: Tensor, options: Options, state: State): void;
}

const tensorsOf = (state: State): Tensor[] => Object.values(state).filter((value) => value instanceof Tensor);

export class Optimizer<Options extends { lr: number } = { lr: number }> {
  /** @internal */
  static readonly methods = METHODS;

  /** Change an option here, such as `lr`, and the next step follows it. */
  readonly param_groups: Group<Options>[] = [];
  readonly state = new Map<Tensor, State>();
  readonly defaults: Options;
  readonly #algorithm: Algorithm<Options>;

  /** @internal */
  constructor(algorithm: Algorithm<Options>, given: never) {
    const { params, ...defaults } = algorithm.signature.bind(given) as { params: Iterable<Tensor | GivenGroup<Options>> };
    const listed = [...params];
    check(listed.length > 0, () => "An optimizer needs parameters.");
    [this.#algorithm, this.defaults] = [algorithm, defaults as Options];
    for (const group of isPlain(listed[0]) ? listed : [{ params: listed }]) this.add_param_group(group as GivenGroup);
  }

  add_param_group(...given: Call<typeof METHODS.add_param_group.text>): void {
    const { params, ...own } = METHODS.add_param_group.bind(given).param_group, listed = listOf(params);
    const all = [...this.#parameters(), ...listed];
    check(new Set(all).size === all.length, () => "A parameter is given twice.");
    check(listed.every((x) => x.is_leaf), () => "Only a leaf can be optimized, not the result of an operation.");
    this.param_groups.push({ ...this.#checked(own), params: listed });
  }

  zero_grad(...given: Call<typeof METHODS.zero_grad.text>): void {
    clearGradients(this.#parameters(), METHODS.zero_grad.bind(given).set_to_none);
  }

  /** Changes each parameter that has a gradient. It first runs any closure, and returns what that returned. */
  step<Loss = undefined>(...given: [closure?: (() => Loss) | null] | [named: { closure?: (() => Loss) | null }]): Loss {
    const { closure } = METHODS.step.bind(given as never), loss = closure ? enable_grad(closure) : undefined;
    for (const group of this.param_groups) {
      for (const parameter of group.params) {
        const gradient = parameter.grad, state = this.state.get(parameter) ?? {};
        if (!gradient) continue;
        this.state.set(parameter, state);
        no_grad(() => local(() => this.#algorithm.update(parameter, gradient, group, state)));
        ++parameter.storage.version;
      }
    }
    return loss as Loss;
  }

  /** It holds the optimizer's own tensors, which later steps change. */
  state_dict(...given: Call<typeof METHODS.state_dict.text>): OptimizerState {
    METHODS.state_dict.bind(given);
    const places = new Map(this.#parameters().map((parameter, i) => [parameter, i]));
    return {
      state: Object.fromEntries([...this.state].map(([parameter, state]) => [places.get(parameter), { ...state }])),
      param_groups: this.param_groups.map(({ params, ...options }) =>
        ({ ...structuredClone(options), params: params.map((x) => places.get(x)!) })),
    };
  }

  /** Copies the state and the options. If it throws, it has changed nothing. */
  load_state_dict(...given: Call<typeof METHODS.load_state_dict.text>): void {
    const { state, param_groups } = METHODS.load_state_dict.bind(given).state_dict, own = this.#parameters();
    const [sizes, ownSizes] = [param_groups, this.param_groups].map((groups) => groups.map(({ params }) => params.length));
    check(equal(sizes, ownSizes), () => `The state has groups of [${sizes}] parameters, and this optimizer has [${ownSizes}].`);
    const options = param_groups.map(({ params: _, ...saved }) => this.#checked(structuredClone(saved)));
    const places = param_groups.flatMap(({ params }) => params);
    const copies = no_grad(() => local(() => places.map((place, i) => copyFor(own[i], state[place] ?? {}))));
    this.dispose();
    for (const [i, copy] of copies.entries()) {
      for (const tensor of tensorsOf(copy)) tensor.keep();
      if (Object.keys(copy).length > 0) this.state.set(own[i], copy);
    }
    this.param_groups.forEach((group, i) => Object.assign(group, options[i]));
  }

  /** Frees the state. */
  dispose(): void {
    for (const state of this.state.values()) for (const tensor of tensorsOf(state)) tensor.dispose();
    this.state.clear();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  #parameters(): Tensor[] {
    return this.param_groups.flatMap(({ params }) => params);
  }

  /** A group's options pass through the constructor's signature. */
  #checked({ initial_lr, ...own }: Record<string, unknown>): Options {
    const named = Object.fromEntries(Object.entries(own).filter(([, value]) => value !== undefined));
    const { params: _, ...options } = this.#algorithm.signature.bind([[], { ...this.defaults, ...named }] as never) as Record<string, unknown>;
    for (const [name, value] of Object.entries(options))
      check(typeof value !== "number" || value >= 0, () => `${name} must be a number from 0, not ${value}.`);
    this.#algorithm.validate(options as Options);
    return { ...options, ...(initial_lr !== undefined && { initial_lr }) } as Options;
  }
}

function copyFor(parameter: Tensor, state: State): State {
  const copies = Object.entries(state).map(([name, value]) => {
    const fits = name === "step" ? typeof value === "number" : value instanceof Tensor && equal(value.shape, parameter.shape);
    check(fits, () => `The state is another model's: ${name} is ${described(value)}, for the parameter ${parameter}.`);
    return [name, value instanceof Tensor ? value.to(parameter.dtype, { copy: true }) : value];
  });
  return Object.fromEntries(copies);
}
