// The bridge to src/web/, which is compiled to WebAssembly.
import { largestBinding } from "../../buffers.js";
import type { Memory } from "../../buffers.js";
import { Gpu } from "../../gpu.js";
import type { Kernel } from "../../gpu.js";
import binary from "./binary.js";
import { DTYPES } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import type { Shape } from "./shapes.js";

/** Elements of a block. A block is known by its address in the module. */
export interface View {
  readonly storage: { block: number };
  readonly dtype: DType;
  readonly offset: number;
  readonly shape: Shape;
  readonly strides: Shape;
}

/** A number in place of a tensor. */
export interface Constant {
  readonly value: number;
  readonly dtype: DType;
}

/** The name of one of the C++ constants that src/web/constants.cpp lists, such as `Fold::Sum`. */
export type Named = `${string}::${string}`;

type Argument = number | boolean | Named | null | undefined | View | Constant | readonly Argument[];

/** Texts are addresses. Where a function can fail, 0 says that it did not. */
interface Exports {
  memory: WebAssembly.Memory;
  _initialize(): void;
  open(buffers: number, sharedBytes: number, mostBytes: number, leastSubgroup: number, largestSubgroup: number): number;
  use(features: number): void;
  can_attend(features: number): number;
  names(): number;
  arguments(): number;
  call(operator: number): number;
  allocate(bytes: number): number;
  release(block: number): number;
  flush(block: number): number;
  hold(): void;
  let_go(): void;
  fault(code: number): number;
}

export class Core {
  readonly memories = new Map<number, Memory>();
  readonly exports: Exports;
  readonly gpu: Gpu;
  readonly formulas: Record<string, number>;
  /** Those of WebGPU's optional features that kernels use. */
  features: string[] = [];
  private readonly operators: Record<string, number>;
  private readonly constants: Map<string, number>;
  private readonly kernels: Kernel[] = [];
  private numbers: Float64Array = new Float64Array();
  private length = 0;

  static async open(device: GPUDevice): Promise<Core> {
    const packed = new Blob([Uint8Array.from(atob(binary), (letter) => letter.charCodeAt(0))]);
    const unpacked = new Response(packed.stream().pipeThrough(new DecompressionStream("gzip")));
    const module = await WebAssembly.compile(await unpacked.arrayBuffer());
    const ready: { core?: Core } = {};
    const memoryAt = (block: number) => ready.core!.memories.get(block)!;
    const instance = await WebAssembly.instantiate(module, {
      host: {
        reserve: (block: number, bytes: number) => ready.core!.memories.set(block, { bytes }),
        recycle(block: number) {
          ready.core!.gpu.buffers.recycle(memoryAt(block));
          ready.core!.memories.delete(block);
        },
        compile: (code: number) => ready.core!.kernels.push(ready.core!.gpu.compile(ready.core!.text(code))),
        dispatch(kernel: number, groups: number, first: number, count: number, blocks: number, bound: number, work: number) {
          const core = ready.core!, { buffer } = core.exports.memory, addresses = new Uint32Array(buffer, blocks, bound), memories = [];
          for (let i = 0; i < bound; ++i) memories.push(memoryAt(addresses[i]));
          core.gpu.dispatch(core.kernels[kernel], groups, new Uint32Array(buffer, first, count), memories, work);
        },
      },
      // The C++ library asks for an environment and for files. Memory starts as zeros, which says that there are none.
      wasi_snapshot_preview1: new Proxy({}, { get: () => () => 0 }),
      env: { emscripten_notify_memory_growth() {} },
    });
    return new Core(instance.exports as unknown as Exports, device, ready);
  }

  private constructor(exports: Exports, device: GPUDevice, ready: { core?: Core }) {
    ready.core = this;
    this.exports = exports;
    this.gpu = new Gpu(device, (code) => this.text(exports.fault(code)));
    exports._initialize();
    const { limits } = device, { subgroupMinSize = 4, subgroupMaxSize = 128 } = device.adapterInfo ?? {};
    const mostBytes = Math.min(largestBinding(device), 2 ** 32 - 4);
    const status = exports.open(
      limits.maxStorageBuffersPerShaderStage, limits.maxComputeWorkgroupStorageSize, mostBytes, subgroupMinSize, subgroupMaxSize);
    this.memories.set(status, this.gpu.status);
    const [operators, formulas, constants] = this.text(exports.names()).split("\n").map((line) => line.trim().split(" "));
    [this.operators, this.formulas] = [operators, formulas].map((names) => Object.fromEntries(names.map((name, i) => [name, i])));
    this.constants = new Map(constants.map((pair) => pair.split("=")).map(([name, number]) => [name, Number(number)]));
  }

  constant(name: Named): number {
    const number = this.constants.get(name);
    if (number === undefined) throw new TypeError(`The kernels have no constant "${name}".`);
    return number;
  }

  call(operator: string, ...operands: Argument[]): void {
    this.rewind();
    for (const operand of operands) this.put(operand);
    if (this.length > this.numbers.length) throw new RangeError("The operation has too many operands.");
    this.raise(this.exports.call(this.operators[operator]));
  }

  allocate(bytes: number): number {
    this.raise(this.exports.allocate(Math.min(bytes, 2 ** 62)));
    return this.rewind()[0];
  }

  release(block: number): void {
    this.raise(this.exports.release(block));
  }

  /** Sends off what fusion holds back. It throws if the block could not be computed. */
  memoryOf(block: number): Memory {
    this.raise(this.exports.flush(block));
    return this.memories.get(block) ?? this.gpu.status;
  }

  async read(block: number, bytes: number): Promise<ArrayBuffer> {
    return this.gpu.read(this.memoryOf(block), bytes);
  }

  // The module's memory moves when it grows.
  private rewind(): Float64Array {
    this.length = 0;
    if (this.numbers.length === 0)
      this.numbers = new Float64Array(this.exports.memory.buffer, this.exports.arguments(), this.constant("web::kMostArguments"));
    return this.numbers;
  }

  // As Reader in src/web/calls.h takes them.
  private put(x: Argument): void {
    const { numbers } = this;
    if (typeof x === "string") {
      numbers[this.length++] = this.constant(x);
    } else if (typeof x !== "object" || x === null) {
      numbers[this.length++] = Number(x ?? 0);
    } else if (!("dtype" in x)) {
      numbers[this.length++] = x.length;
      for (const item of x) this.put(item);
    } else {
      numbers[this.length++] = "value" in x ? 1 : 2;
      numbers[this.length++] = this.constant(DTYPES[x.dtype].code);
      if ("value" in x) return void (numbers[this.length++] = x.value);
      numbers[this.length++] = x.storage.block;
      numbers[this.length++] = x.offset;
      this.putSizes(x.shape);
      this.putSizes(x.strides);
    }
  }

  private putSizes(sizes: Shape): void {
    this.numbers[this.length++] = sizes.length;
    for (let i = 0; i < sizes.length; ++i) this.numbers[this.length++] = sizes[i];
  }

  private text(address: number): string {
    const bytes = new Uint8Array(this.exports.memory.buffer, address);
    return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
  }

  private raise(error: number): void {
    if (error !== 0) throw new Error(this.text(error));
  }
}
