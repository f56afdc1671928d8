import { Buffers, COPY_DST, MAP_READ, UNIFORM } from "./buffers.js";
import type { Awaited, Memory, Slot } from "./buffers.js";

const PARAMETER_SPACE = 1 << 16, MOST_PARAMETER_BYTES = 4096, PARAMETER_ALIGNMENT = 256;
// A submit ends at about what a slow GPU does within its watchdog, or sooner, so that the GPU can begin.
const SUBMIT_WORK = 2 ** 30, SUBMIT_COMMANDS = 48;
const MOST_BIND_GROUPS = 1 << 14, SMALL_READ = 4096, STATUS_BYTES = 16, COMPUTE_STAGE = 4;

interface Kernel extends Awaited {
  layout: GPUBindGroupLayout;
  writes: boolean[];
  pipeline?: GPUComputePipeline;
}

/** What a kernel reported of bad data. */
export interface Fault {
  code: number;
  size: number;
  index: bigint;
}

const wholeWords = (bytes: number): number => Math.ceil(bytes / 4) * 4;

/** Runs commands in order. From one that needs a new pipeline or buffer, they wait, and the caller goes on. */
export class Gpu {
  readonly buffers: Buffers;
  readonly counts = { launches: 0, compiles: 0, submits: 0 };
  private readonly kernels: Kernel[] = [];
  private readonly bindGroups = new Map<string, GPUBindGroup>();
  private readonly words = new Uint32Array(PARAMETER_SPACE / 4);
  private readonly parameters: GPUBuffer;
  private readonly smallReads: GPUBuffer[] = [];
  private backlog: { needs: Awaited[]; run: () => void }[] = [];
  private open?: { encoder: GPUCommandEncoder; pass?: GPUComputePassEncoder; bytes: number; work: number; count: number };
  private validation: Promise<unknown> = Promise.resolve();
  private failure?: Error;

  constructor(readonly device: GPUDevice) {
    this.parameters = device.createBuffer({ size: PARAMETER_SPACE, usage: UNIFORM | COPY_DST });
    this.buffers = new Buffers(device, (buffers) =>
      this.enqueue([], () => {
        this.submit();
        this.bindGroups.clear();
        for (const buffer of buffers) buffer.destroy();
      }),
    );
    device.lost.then(({ message }) => (this.failure = new Error(`The GPU device was lost, and its tensors with it. ${message}`)));
  }

  get isLost(): boolean {
    return this.failure !== undefined;
  }

  compile(code: string): void {
    const { device } = this, visibility = COMPUTE_STAGE;
    const writes = [...code.matchAll(/var<storage, (\w+)>/g)].map(([, access]) => access === "read_write");
    const layouts: GPUBufferBindingLayout[] = writes.map((x) => ({ type: x ? "storage" : "read-only-storage" }));
    layouts.unshift({ type: "uniform", hasDynamicOffset: true });
    const layout = device.createBindGroupLayout({ entries: layouts.map((buffer, binding) => ({ binding, visibility, buffer })) });
    const kernel: Kernel = { layout, writes };
    kernel.pending = device
      .createComputePipelineAsync({
        layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
        compute: { module: device.createShaderModule({ code }) },
      })
      .then(
        (pipeline) => void (kernel.pipeline = pipeline),
        (error) => void (kernel.failure = new Error(`A kernel did not compile: ${error.message}`)),
      )
      .finally(() => (kernel.pending = undefined));
    this.counts.compiles = this.kernels.push(kernel);
  }

  /** `parameters` need only last for the call. */
  dispatch(number: number, groups: number, parameters: Uint32Array, memories: Memory[], work: number): void {
    const kernel = this.kernels[number], slots = memories.map((memory) => this.buffers.slotOf(memory));
    const needs = [kernel, ...slots], words = this.mustWait(needs) ? parameters.slice() : parameters;
    ++this.counts.launches;
    this.enqueue(needs, () => {
      // A command that cannot run spoils only what stems from it.
      const failure = [...needs, ...memories].find((one) => one.failure)?.failure;
      if (!failure) return this.encode(number, groups, words, slots, work);
      for (const [i, memory] of memories.entries()) if (kernel.writes[i] && memory !== this.status) memory.failure = failure;
    });
  }

  /** Where kernels report bad data. */
  status!: Memory;

  write(memory: Memory, bytes: Uint8Array): void {
    const slot = this.buffers.slotOf(memory);
    if (bytes.length % 4 !== 0 || this.mustWait([slot])) {
      const original = bytes;
      (bytes = new Uint8Array(wholeWords(bytes.length))).set(original);
    }
    this.enqueue([slot], () => {
      this.submit();
      if (!slot.failure) this.device.queue.writeBuffer(slot.buffer, 0, bytes as Uint8Array<ArrayBuffer>);
    });
  }

  /** Copies the first bytes of `memory` after all commands so far, and gives any fault of theirs. */
  async read(memory: Memory, bytes: number): Promise<{ contents: ArrayBuffer; fault?: Fault }> {
    const size = STATUS_BYTES + wholeWords(bytes), isSmall = size <= SMALL_READ;
    const copy = (isSmall && this.smallReads.pop()) ||
      this.device.createBuffer({ size: isSmall ? SMALL_READ : size, usage: MAP_READ | COPY_DST });
    const status = this.buffers.slotOf(this.status);
    let contents: ArrayBuffer;
    try {
      await this.copyOut(memory, bytes, copy, STATUS_BYTES, (encoder) => {
        encoder.copyBufferToBuffer(status.buffer, 0, copy, 0, STATUS_BYTES);
        encoder.clearBuffer(status.buffer);
      });
      await Promise.all([copy.mapAsync(MAP_READ, 0, size).catch((error) => this.explain(error)), this.validation]);
      if (this.failure) throw this.failure;
      contents = copy.getMappedRange(0, size).slice(0);
    } catch (error) {
      copy.destroy();
      throw error;
    }
    copy.unmap();
    isSmall ? this.smallReads.push(copy) : copy.destroy();
    const [code, limit] = new Uint32Array(contents, 0, 2), index = new BigInt64Array(contents, 8, 1)[0];
    return { contents: contents.slice(STATUS_BYTES, STATUS_BYTES + bytes), fault: code ? { code, size: limit, index } : undefined };
  }

  /** Resolves once the copy is submitted. */
  copyOut(memory: Memory, bytes: number, to: GPUBuffer, offset = 0, more?: (encoder: GPUCommandEncoder) => void): Promise<void> {
    const slot = this.buffers.slotOf(memory), status = this.buffers.slotOf(this.status);
    return new Promise((resolve, reject) =>
      this.enqueue([slot, status], () => {
        const failure = this.failure ?? slot.failure ?? memory.failure;
        if (failure) return reject(failure);
        const open = this.begin();
        open.pass?.end();
        open.pass = undefined;
        open.encoder.copyBufferToBuffer(slot.buffer, 0, to, offset, wholeWords(bytes));
        more?.(open.encoder);
        resolve(this.submit());
      }),
    );
  }

  // A read can fail a moment before the loss is announced.
  private async explain(error: Error): Promise<never> {
    await Promise.race([this.device.lost, new Promise((resolve) => setTimeout(resolve, 1000))]);
    throw this.failure ?? new Error(`The GPU's result could not be read, perhaps for lack of memory: ${error.message}`);
  }

  private mustWait(needs: Awaited[]): boolean {
    return this.backlog.length > 0 || needs.some((one) => one.pending);
  }

  private enqueue(needs: Awaited[], run: () => void): void {
    if (!this.mustWait(needs)) return run();
    if (this.backlog.push({ needs, run }) === 1) void this.catchUp();
  }

  private async catchUp(): Promise<void> {
    for (const { needs, run } of this.backlog) {
      for (const one of needs) if (one.pending) await one.pending;
      run();
    }
    this.backlog = [];
  }

  private begin(): NonNullable<Gpu["open"]> {
    if (!this.open) queueMicrotask(() => this.submit());
    return (this.open ??= { encoder: this.device.createCommandEncoder(), bytes: 0, work: 0, count: 0 });
  }

  private encode(number: number, groups: number, parameters: Uint32Array, slots: Slot[], work: number): void {
    const open = this.begin(), pass = (open.pass ??= open.encoder.beginComputePass());
    this.words.set(parameters, open.bytes / 4);
    pass.setPipeline(this.kernels[number].pipeline!);
    pass.setBindGroup(0, this.bindGroup(number, slots), [open.bytes]);
    pass.dispatchWorkgroups(groups);
    open.bytes += Math.ceil(parameters.byteLength / PARAMETER_ALIGNMENT) * PARAMETER_ALIGNMENT;
    const isFull = open.bytes + MOST_PARAMETER_BYTES > PARAMETER_SPACE;
    if ((open.work += work) > SUBMIT_WORK || ++open.count >= SUBMIT_COMMANDS || isFull) this.submit();
  }

  // A loop gets the same buffers back in each round, so its bind groups recur.
  private bindGroup(number: number, slots: Slot[]): GPUBindGroup {
    const key = `${number} ${slots.map((slot) => slot.id)}`;
    let group = this.bindGroups.get(key);
    if (group) return group;
    const resources = [{ buffer: this.parameters, size: MOST_PARAMETER_BYTES }, ...slots.map(({ buffer }) => ({ buffer }))];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    group = this.device.createBindGroup({ layout: this.kernels[number].layout, entries });
    if (this.bindGroups.size >= MOST_BIND_GROUPS) this.bindGroups.clear();
    this.bindGroups.set(key, group);
    return group;
  }

  private submit(): void {
    const { open, device } = this;
    if (!open) return;
    this.open = undefined;
    ++this.counts.submits;
    // WebGPU would drop a faulty submit in silence, and later reads would give stale numbers.
    device.pushErrorScope("validation");
    open.pass?.end();
    device.queue.writeBuffer(this.parameters, 0, this.words, 0, open.bytes / 4);
    device.queue.submit([open.encoder.finish()]);
    this.validation = device.popErrorScope().then(
      (error) => error && (this.failure ??= new Error(`WebGPU refused some work, so no result can be trusted: ${error.message}`)),
      () => {},
    );
  }
}
