// A state is a list of tensors: the hidden one, and for an LSTM the cell.
import { cat, stack } from "../arranging.js";
import { local } from "../scope.js";
import { check, equal, range } from "../shapes.js";
import type { Shape } from "../shapes.js";
import { signature } from "../signature.js";
import type { Bound, Call, OneLine } from "../signature_types.js";
import type { Tensor } from "../tensor.js";
import * as F from "./functional.js";
import { FACTORY, drawn, layer } from "./layer.js";

interface Rule {
  gates: number;
  states: number;
  /** The next state, from the projections of the input and of the hidden state. */
  next(ofInput: Tensor, ofHidden: Tensor, state: Tensor[]): Tensor[];
}

const LSTM_RULE: Rule = {
  gates: 4,
  states: 2,
  next(ofInput, ofHidden, [, before]) {
    const [input, forget, candidate, output] = ofInput.add(ofHidden).chunk(4, -1);
    const cell = forget.sigmoid().mul(before).add(input.sigmoid().mul(candidate.tanh()));
    return [output.sigmoid().mul(cell.tanh()), cell];
  },
};

const GRU_RULE: Rule = {
  gates: 3,
  states: 1,
  next(ofInput, ofHidden, [before]) {
    const x = ofInput.chunk(3, -1), h = ofHidden.chunk(3, -1), [reset, update] = range(2).map((i) => x[i].add(h[i]).sigmoid());
    const candidate = x[2].add(reset.mul(h[2])).tanh();
    return [before.sub(candidate).mul(update).add(candidate)];
  },
};

const CELL = `(input_size: int, hidden_size: int, bias: boolean = true, ${FACTORY})` as const;
const STACK = `(input_size: int, hidden_size: int, num_layers: int = 1, bias: boolean = true, batch_first: boolean = false,
  dropout: number = 0, bidirectional: boolean = false, proj_size = 0, ${FACTORY})` as const;
type Stack = Omit<Bound<OneLine<typeof STACK>>, "bias" | "dtype"> & { training: boolean };

const field = (module: object, name: string): Tensor => module[name as never];

function addWeights(module: { options: Bound<typeof CELL> }, rule: Rule, inputs: number, suffix = ""): void {
  const { hidden_size, bias, dtype } = module.options, rows = rule.gates * hidden_size;
  const shapes = { weight_ih: [rows, inputs], weight_hh: [rows, hidden_size], ...(bias && { bias_ih: [rows], bias_hh: [rows] }) };
  for (const [name, shape] of Object.entries(shapes)) Object.assign(module, { [name + suffix]: drawn(shape, hidden_size, dtype) });
}

const projected = (module: object, x: Tensor, side: "ih" | "hh", suffix = ""): Tensor =>
  F.linear(x, field(module, `weight_${side}${suffix}`), field(module, `bias_${side}${suffix}`));

function firstState(rule: Rule, given: readonly Tensor[] | null, input: Tensor, shape: Shape): Tensor[] {
  check(!given || (given.length === rule.states && given.every((x) => equal(x.shape, shape))), () =>
    `hx must be ${rule.states} of the shape [${shape}], not ${given?.join(" and ")}.`);
  return given ? [...given] : range(rule.states).map(() => input.new_zeros(shape));
}

function stepped(cell: { hidden_size: number }, rule: Rule, input: Tensor, given: readonly Tensor[] | null): Tensor[] {
  return local(() => {
    const state = firstState(rule, given, input, [...input.shape.slice(0, -1), cell.hidden_size]);
    return rule.next(projected(cell, input, "ih"), projected(cell, state[0], "hh"), state);
  });
}

const suffixesOf = ({ bidirectional }: Stack, level: number): string[] => [`_l${level}`, `_l${level}_reverse`].slice(0, bidirectional ? 2 : 1);

function addLevels(module: Stack & { options: Bound<typeof CELL> }, rule: Rule): void {
  check(module.num_layers > 0 && module.hidden_size > 0, () => "num_layers and hidden_size must be positive.");
  for (const level of range(module.num_layers)) {
    const suffixes = suffixesOf(module, level);
    for (const suffix of suffixes) addWeights(module, rule, level === 0 ? module.input_size : suffixes.length * module.hidden_size, suffix);
  }
}

/** One level in one direction, over (time, ...). It gives every hidden state, and the last whole state. */
function swept(module: Stack, rule: Rule, suffix: string, x: Tensor, first: Tensor[]): [Tensor, Tensor[]] {
  const inputs = projected(module, x, "ih", suffix).unbind(), times = range(inputs.length), outputs: Tensor[] = [];
  let state = first;
  for (const time of suffix.endsWith("reverse") ? times.reverse() : times) {
    state = local(() => rule.next(inputs[time], projected(module, state[0], "hh", suffix), state));
    outputs[time] = state[0];
  }
  return [stack(outputs), state];
}

function unrolled(module: Stack, rule: Rule, input: Tensor, given: readonly Tensor[] | null): [Tensor, Tensor[]] {
  check([2, 3].includes(input.ndim) && input.numel() > 0, () =>
    `The input must be a sequence or a batch of them, not the shape [${input.shape}].`);
  const timeFirst = (x: Tensor) => (module.batch_first && x.ndim === 3 ? x.transpose(0, 1) : x);
  return local(() => {
    let x = timeFirst(input);
    const count = module.num_layers * suffixesOf(module, 0).length, lasts: Tensor[][] = [];
    const first = firstState(rule, given, input, [count, ...x.shape.slice(1, -1), module.hidden_size]);
    for (const level of range(module.num_layers)) {
      const below = F.dropout(x, module.dropout, module.training && level > 0);
      const directions = suffixesOf(module, level).map((suffix) => {
        const [outputs, last] = local(() => swept(module, rule, suffix, below, first.map((all) => all.select(0, lasts.length))));
        lasts.push(last);
        return outputs;
      });
      x = directions.length > 1 ? cat(directions, -1) : directions[0];
    }
    return [timeFirst(x), first.map((_, i) => stack(lasts.map((last) => last[i])))];
  });
}

const WITH_CELL = signature("forward", "(input: Tensor, hx: Tensor[] = null)");
const WITH_HIDDEN = signature("forward", "(input: Tensor, hx: Tensor = null)");

/** Its parameters have PyTorch's names, such as `weight_ih_l0`. */
export class LSTM extends layer("LSTM", STACK) {
  [name: `${"weight" | "bias"}_${string}`]: Tensor;

  constructor(...given: Call<typeof LSTM.signature.text>) {
    super(...given);
    addLevels(this, LSTM_RULE);
  }

  forward(...given: Call<typeof WITH_CELL.text>): [output: Tensor, state: [h_n: Tensor, c_n: Tensor]] {
    const { input, hx } = WITH_CELL.bind(given);
    return unrolled(this, LSTM_RULE, input, hx) as [Tensor, [Tensor, Tensor]];
  }
}

/** Its parameters have PyTorch's names, such as `weight_ih_l0`. */
export class GRU extends layer("GRU", STACK) {
  [name: `${"weight" | "bias"}_${string}`]: Tensor;

  constructor(...given: Call<typeof GRU.signature.text>) {
    super(...given);
    addLevels(this, GRU_RULE);
  }

  forward(...given: Call<typeof WITH_HIDDEN.text>): [output: Tensor, h_n: Tensor] {
    const { input, hx } = WITH_HIDDEN.bind(given), [output, [last]] = unrolled(this, GRU_RULE, input, hx && [hx]);
    return [output, last];
  }
}

export class LSTMCell extends layer("LSTMCell", CELL) {
  [name: `${"weight" | "bias"}_${string}`]: Tensor;

  constructor(...given: Call<typeof CELL>) {
    super(...given);
    addWeights(this, LSTM_RULE, this.input_size);
  }

  forward(...given: Call<typeof WITH_CELL.text>): [h: Tensor, c: Tensor] {
    const { input, hx } = WITH_CELL.bind(given);
    return stepped(this, LSTM_RULE, input, hx) as [Tensor, Tensor];
  }
}

export class GRUCell extends layer("GRUCell", CELL) {
  [name: `${"weight" | "bias"}_${string}`]: Tensor;

  constructor(...given: Call<typeof CELL>) {
    super(...given);
    addWeights(this, GRU_RULE, this.input_size);
  }

  forward(...given: Call<typeof WITH_HIDDEN.text>): Tensor {
    const { input, hx } = WITH_HIDDEN.bind(given);
    return stepped(this, GRU_RULE, input, hx && [hx])[0];
  }
}
