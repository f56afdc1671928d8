import type { View } from "./core.js";
import { core } from "./device.js";
import { DTYPES, isFloating } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import type { Node } from "./autograd.js";
import type { Methods } from "./methods.js";
import { countOf, denseStrides, wrapDim } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Storage } from "./storage.js";

export type Operand = Tensor | number | boolean;

/** What a tensor must give back. It does not lead to the tensor, so that the collector can find that unused. */
interface Holdings {
  storage?: Storage;
  node?: Node;
}

function giveBack(holdings: Holdings): void {
  holdings.node?.release();
  holdings.storage?.release();
  holdings.node = holdings.storage = undefined;
}

const collector = new FinalizationRegistry(giveBack);

export interface Tensor extends Methods {}

export class Tensor implements View {
  /** @internal The tensors that the innermost scope will free. */
  static scope: Set<Tensor> | undefined;

  readonly shape: Shape;
  private readonly holdings: Holdings;
  private home: Set<Tensor> | undefined;
  private gradient: Tensor | null = null;
  private isLearning = false;

  /** @internal */
  constructor(storage: Storage, readonly dtype: DType, shape: Shape, readonly strides: Shape, readonly offset: number) {
    this.shape = Object.freeze(shape);
    this.holdings = { storage: storage.retain() };
    this.belongTo(Tensor.scope);
  }

  /** @internal */
  static empty(shape: Shape, dtype: DType): Tensor {
    return new Tensor(new Storage(countOf(shape) * DTYPES[dtype].bytes), dtype, shape, denseStrides(shape), 0);
  }

  /** @internal The same memory, unknown to autograd. */
  laidOut(shape = this.shape, strides = this.strides, offset = this.offset): Tensor {
    return new Tensor(this.storage, this.dtype, shape, strides, offset);
  }

  get storage(): Storage {
    const { storage } = this.holdings;
    if (!storage) throw new Error("This tensor has been freed. Return it from its scope, or call keep() on it.");
    if (storage.owner !== core()) throw new Error("This tensor was on a GPU device that has been lost.");
    return storage;
  }

  get ndim(): number {
    return this.shape.length;
  }

  size(dim: number): number {
    return this.shape[wrapDim(dim, this.ndim)];
  }

  numel(): number {
    return countOf(this.shape);
  }

  is_contiguous(): boolean {
    const dense = denseStrides(this.shape);
    return this.shape.every((size, i) => size === 1 || this.strides[i] === dense[i]) || this.numel() === 0;
  }

  detach(): Tensor {
    this.storage.hasViews = true;
    return this.laidOut();
  }

  get requires_grad(): boolean {
    return this.isLearning || this.holdings.node !== undefined;
  }

  requires_grad_(learns = true): this {
    if (learns && !isFloating(this.dtype)) throw new TypeError(`A tensor of ${this.dtype} cannot have a gradient.`);
    if (!learns && this.node) throw new Error("Only a leaf can stop requiring a gradient; use detach().");
    this.isLearning = learns;
    return this;
  }

  /** The tensor owns its gradient: a new one frees the old, and no scope does. */
  get grad(): Tensor | null {
    return this.gradient;
  }

  set grad(gradient: Tensor | null) {
    if (gradient && (gradient.dtype !== this.dtype || `${gradient.shape}` !== `${this.shape}`))
      throw new TypeError(`A gradient must be ${this.dtype} [${this.shape}], not ${gradient.dtype} [${gradient.shape}].`);
    const old = this.gradient;
    this.gradient = gradient && gradient.laidOut().keep();
    old?.dispose();
  }

  /** @internal What made it, if autograd knows. */
  get node(): Node | undefined {
    return this.holdings.node;
  }

  set node(node: Node | undefined) {
    node?.retain();
    this.holdings.node?.release();
    this.holdings.node = node;
  }

  get is_disposed(): boolean {
    return !this.holdings.storage;
  }

  /** Takes it out of its scope. */
  keep(): this {
    if (this.home?.delete(this)) this.belongTo(undefined);
    return this;
  }

  /** @internal */
  belongTo(scope: Set<Tensor> | undefined): void {
    this.home = scope;
    scope ? scope.add(this) : collector.register(this, this.holdings);
  }

  /** Its memory is freed once no view and no pending backward pass needs it. */
  dispose(): void {
    this.grad = null;
    giveBack(this.holdings);
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  toString(): string {
    return `Tensor(${this.dtype} [${this.shape.join(", ")}])`;
  }
}

export function checkedTensor(x: Tensor): Tensor {
  if (x instanceof Tensor) return x;
  throw new TypeError(`Expected a tensor, not ${(x as object | null)?.constructor?.name ?? x}.`);
}
