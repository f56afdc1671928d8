import type { View } from "./core.js";
import { core } from "./device.js";
import { DTYPES, isFloating } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { countOf, denseStrides } from "./shapes.js";
import type { Shape } from "./shapes.js";
import { Storage } from "./storage.js";
import type { Counted } from "./storage.js";

export type Operand = Tensor | number | boolean;

/** What a tensor must give back. It does not lead to the tensor, so that the collector can find that unused. */
interface Holdings {
  storage?: Storage;
  node?: Counted;
}

function giveBack(holdings: Holdings): void {
  if (holdings.storage) --holdings.storage.tensors;
  holdings.node?.release();
  holdings.storage?.release();
  holdings.node = holdings.storage = undefined;
}

const collector = new FinalizationRegistry(giveBack);

/** An array of numbers on the GPU. Every function whose first parameter is `input` is also its method. */
export class Tensor implements View {
  /** @internal The tensors that the innermost scope will free. */
  static scope: Set<Tensor> | undefined;

  readonly shape: Shape;
  /** @internal The tensor that PyTorch would have returned in place of this one. */
  original: Tensor | undefined;
  private readonly holdings: Holdings;
  private home: Set<Tensor> | undefined;
  private gradient: Tensor | null = null;
  private isLearning = false;
  // A gradient is freed once neither the tensor whose it is nor a scope that returned it needs it.
  private isGradient = false;
  private isClaimed = true;

  /** @internal */
  constructor(storage: Storage, readonly dtype: DType, shape: Shape, readonly strides: Shape, readonly offset: number) {
    this.shape = Object.freeze(shape);
    this.holdings = { storage: storage.retain() };
    ++storage.tensors;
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

  /** @internal From now on it shows the memory of `other`, which has its shape. Whoever holds this tensor sees the change. */
  become(other: Tensor): void {
    const { storage, dtype, strides, offset } = other;
    ++storage.retain().tensors;
    giveBack(this.holdings);
    this.holdings.storage = storage;
    Object.assign(this, { dtype, strides, offset });
    if (this.gradient && this.gradient.dtype !== dtype) this.grad = this.gradient.to(dtype);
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

  /** The size of the first dimension, as `len(x)` is in Python. */
  get length(): number {
    return this.size(0);
  }

  /** Its views along the first dimension. */
  [Symbol.iterator](): Iterator<Tensor> {
    return this.unbind(0).values();
  }

  get requires_grad(): boolean {
    return this.isLearning || this.holdings.node !== undefined;
  }

  set requires_grad(learns: boolean) {
    if (learns && !isFloating(this.dtype)) throw new TypeError(`A tensor of ${this.dtype} cannot have a gradient.`);
    if (!learns && this.node) throw new Error("Only a leaf can stop requiring a gradient; use detach().");
    this.isLearning = learns;
  }

  get is_leaf(): boolean {
    return this.holdings.node === undefined;
  }

  /** A new gradient frees the old one, unless that was kept or returned from a scope. */
  get grad(): Tensor | null {
    return this.gradient;
  }

  set grad(gradient: Tensor | null) {
    if (gradient && (gradient.dtype !== this.dtype || `${gradient.shape}` !== `${this.shape}`))
      throw new TypeError(`A gradient must be ${this.dtype} [${this.shape}], not ${gradient.dtype} [${gradient.shape}].`);
    const old = this.gradient;
    this.gradient = gradient && gradient.laidOut().keep();
    if (this.gradient) [this.gradient.isGradient, this.gradient.isClaimed] = [true, false];
    if (!old) return;
    old.isGradient = false;
    if (!old.isClaimed) old.dispose();
  }

  /** @internal What made it, if autograd knows. */
  get node(): Counted | undefined {
    return this.holdings.node;
  }

  set node(node: Counted | undefined) {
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
    this.isClaimed = true;
    return this;
  }

  /** @internal If it is a gradient that only its tensor holds, the scope holds it too. */
  claimFor(scope: Set<Tensor> | undefined): void {
    if (this.isClaimed) return;
    this.isClaimed = true;
    (this.home = scope)?.add(this);
  }

  /** @internal Its scope has ended. */
  abandon(): void {
    this.home = undefined;
    if (this.isGradient) this.isClaimed = false;
    else this.dispose();
  }

  /** @internal */
  belongTo(scope: Set<Tensor> | undefined): void {
    this.home = scope;
    scope ? scope.add(this) : collector.register(this, this.holdings);
  }

  /** Its memory is freed once no view and no pending backward pass needs it. */
  dispose(): void {
    this.grad = null;
    this.original = undefined;
    giveBack(this.holdings);
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  toString(): string {
    return `Tensor(${this.dtype} [${this.shape.join(", ")}])`;
  }

  /** `JSON.stringify` cannot wait for the elements, so it throws rather than leave them out. */
  toJSON(): never {
    throw new TypeError(`${this} cannot be turned into JSON. Read it with await x.tolist(), or use save.`);
  }

  /** JavaScript's own operators cannot see the elements, so `loss < 1` and `a + b` throw. */
  [Symbol.toPrimitive](hint: string): string {
    if (hint === "string") return this.toString();
    throw new TypeError(`${this} is no number. Read it with await x.item(), or use a method such as add or lt.`);
  }
}
