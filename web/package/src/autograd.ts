import { isFloating } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { declared } from "./operator.js";
import type { Shape } from "./shapes.js";
import { Counted } from "./storage.js";
import type { Storage } from "./storage.js";
import { Tensor } from "./tensor.js";
import type { Operand } from "./tensor.js";

/**
 * An input, what its gradient needs, and its formula, which gets the result's gradient and then those. The
 * formula's result is summed and cast to fit the input. A closure must never hold the operation's result.
 */
export type Rule = [input: Operand | null | undefined, saved: (Operand | null | undefined)[], formula: Formula];
// Each formula knows which of its saved values are tensors.
export type Formula = (grad: Tensor, ...saved: never[]) => Tensor;

/** A tensor that a node holds, with no handle of its own for a scope to free. */
class Saved {
  readonly storage: Storage;
  private readonly version: number;
  private readonly layout: [DType, Shape, Shape, number];

  constructor(tensor: Tensor) {
    this.storage = tensor.storage.retain();
    this.version = this.storage.version;
    this.layout = [tensor.dtype, tensor.shape, tensor.strides, tensor.offset];
  }

  open(): Tensor {
    if (this.version !== this.storage.version) throw new Error("A tensor that backward needs has been changed in place.");
    return new Tensor(this.storage, ...this.layout);
  }
}

export class Edge {
  readonly target: Node | Tensor;
  readonly shape: Shape;
  readonly dtype: DType;
  private saved: unknown[] | undefined;

  constructor(input: Tensor, saved: Rule[1], private readonly formula: Formula) {
    this.target = nodeOf(input)?.retain() ?? input;
    this.shape = input.shape;
    this.dtype = input.dtype;
    this.saved = saved.map((x) => (x instanceof Tensor ? new Saved(x) : x));
  }

  gradient(upstream: Tensor): Tensor {
    if (!this.saved) throw new Error("An earlier backward pass has freed this graph. Give that one { retain_graph: true }.");
    return this.formula(upstream, ...(this.saved.map((x) => (x instanceof Saved ? x.open() : x)) as never[]));
  }

  /** Returns the storages to release. */
  forget(): Counted[] {
    const held = (this.saved ?? []).flatMap((x) => (x instanceof Saved ? [x.storage] : []));
    if (held.length > 0) this.saved = undefined;
    return held;
  }
}

export class Node extends Counted {
  private static count = 0;
  /** Later nodes have higher numbers. */
  readonly number = ++Node.count;

  constructor(readonly edges: Edge[]) {
    super();
  }

  protected free(): Counted[] {
    return this.edges.flatMap((edge) => (edge.target instanceof Node ? [edge.target, ...edge.forget()] : edge.forget()));
  }
}

export const nodeOf = (x: Tensor): Node | undefined => x.node as Node | undefined;

let isEnabled = true;

export const isTracked = (x: unknown): x is Tensor => isEnabled && x instanceof Tensor && x.requires_grad;

function recording<Result>(name: string, records: boolean, work: () => Result, surplus: unknown[]): Result {
  if (typeof work !== "function" || surplus.length > 0) throw new TypeError(`${name} takes one function: ${name}(() => ...).`);
  const before = isEnabled;
  isEnabled = records;
  try {
    const result = work();
    if (result instanceof Promise) throw new TypeError(`${name} cannot await. Return a tensor from it, and read that.`);
    return result;
  } finally {
    isEnabled = before;
  }
}

/** Runs `work` without recording it for backward. */
export function no_grad<Result>(work: () => Result, ...none: []): Result {
  return recording("no_grad", false, work, none);
}

/** Runs `work` and records it for backward, even inside `no_grad`. */
export function enable_grad<Result>(work: () => Result, ...none: []): Result {
  return recording("enable_grad", true, work, none);
}

export const is_grad_enabled = declared("is_grad_enabled", "() => boolean")(() => isEnabled);

/** Records how `result` stems from the inputs that require a gradient. */
export function derived(result: Tensor, ...rules: Rule[]): Tensor {
  const edges: Edge[] = [];
  for (const [input, saved, formula] of rules) if (isTracked(input) && isFloating(result.dtype)) edges.push(new Edge(input, saved, formula));
  if (edges.length > 0) result.node = new Node(edges);
  return result;
}
