// The queue of WebGPU commands, for exports and for the npm package.
import { Buffers, COPY_DST, MAP_READ, UNIFORM, roundUp } from "./buffers.js";

/** @import {Awaited, Memory, Slot} from "./buffers.js" */
/** @typedef {Awaited & {layout: GPUBindGroupLayout, writes: boolean[], pipeline?: GPUComputePipeline}} Kernel */
/** @typedef {{encoder: GPUCommandEncoder, pass?: GPUComputePassEncoder, bytes: number, work: number, count: number}} Batch */
/** @typedef {{group?: GPUBindGroup, next?: Map<Awaited, BindGroups>}} BindGroups A tree, by the kernel and then by each slot. */

const PARAMETER_SPACE = 1 << 16, MOST_PARAMETER_BYTES = 4096, PARAMETER_ALIGNMENT = 256;
// A browser does not say how fast its GPU is, so a batch gets the work that a slow one does within its watchdog.
// It also ends after a few commands, so that the GPU can begin.
const BATCH_WORK = 2 ** 30, BATCH_COMMANDS = 48, FEWEST_GROUPS = 256, MOST_GROUPS = 65535;
const MOST_BIND_GROUPS = 1 << 14, SMALL_READ = 4096, STATUS_BYTES = 16, COMPUTE_STAGE = 4;
const WANTED_LIMITS = /** @type {const} */ ([
  "maxBufferSize", "maxStorageBufferBindingSize", "maxStorageBuffersPerShaderStage", "maxComputeWorkgroupStorageSize",
]);

/** A device with the adapter's own limits, and those of `features` that it has.
 * @param {GPU | undefined} gpu @param {GPUFeatureName[]} features */
export async function requestDevice(gpu, features = []) {
  if (!gpu) throw new Error("There is no WebGPU here. A page needs HTTPS or localhost, and Node needs init({ gpu }).");
  const adapter = await gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("WebGPU found no GPU that it may use.");
  return adapter.requestDevice({
    requiredFeatures: features.filter((name) => adapter.features.has(name)),
    requiredLimits: Object.fromEntries(WANTED_LIMITS.map((name) => [name, adapter.limits[name]])),
  });
}

/** Waits until WebGPU has made all of them, and throws if it could not. @param {Awaited[]} all */
export async function whenMade(all) {
  for (const one of all) {
    await one.pending;
    if (one.failure) throw one.failure;
  }
}

/** @param {BindGroups} tree @param {Awaited} key */
function branch(tree, key) {
  let next = tree.next?.get(key);
  if (!next) (tree.next ??= new Map()).set(key, (next = {}));
  return next;
}

/** Runs commands in order. From one that needs a new pipeline or buffer, they wait, and the caller goes on. */
export class Gpu {
  counts = { launches: 0, compiles: 0, submits: 0 };
  /** Why no result can be had any more. @type {Error | undefined} */
  failure;
  /** @type {BindGroups} */
  #bindGroups = {};
  #bindGroupCount = 0;
  #words = new Uint32Array(PARAMETER_SPACE / 4);
  #parameters;
  /** @type {GPUBuffer[]} */
  #smallReads = [];
  /** @type {{needs: Awaited[], run: () => void}[]} */
  #backlog = [];
  /** What the backlog's commands use. @type {Set<Awaited>} */
  #promised = new Set();
  /** @type {Batch | undefined} */
  #batch;
  /** @type {Promise<unknown>} */
  #validation = Promise.resolve();
  #faultMessage;

  /** @param {GPUDevice} device @param {(code: number) => string} faultMessage for the codes that kernels report */
  constructor(device, faultMessage) {
    this.device = device;
    this.#faultMessage = faultMessage;
    this.#parameters = device.createBuffer({ size: PARAMETER_SPACE, usage: UNIFORM | COPY_DST });
    this.buffers = new Buffers(device, (buffers) =>
      this.#enqueue([], () => {
        this.#submit();
        this.#forgetBindGroups();
        for (const buffer of buffers) buffer.destroy();
      }),
    );
    /** Where kernels report bad data: a code, a size and an index. */
    this.status = this.buffers.zeros(STATUS_BYTES);
    device.lost.then(({ message }) => (this.failure ??= new Error(`The GPU device was lost, and its tensors with it. ${message}`)));
  }

  /** @param {string} code */
  compile(code) {
    const { device } = this, visibility = COMPUTE_STAGE, module = device.createShaderModule({ code });
    const writes = [...code.matchAll(/var<storage, (\w+)>/g)].map(([, access]) => access === "read_write");
    /** @type {GPUBufferBindingLayout[]} */
    const layouts = writes.map((x) => ({ type: x ? "storage" : "read-only-storage" }));
    layouts.unshift({ type: "uniform", hasDynamicOffset: true });
    const layout = device.createBindGroupLayout({ entries: layouts.map((buffer, binding) => ({ binding, visibility, buffer })) });
    ++this.counts.compiles;
    /** @type {Kernel} */
    const kernel = { layout, writes };
    kernel.pending = device
      .createComputePipelineAsync({ layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }), compute: { module } })
      .then(
        (pipeline) => void (kernel.pipeline = pipeline),
        async (error) => {
          const { messages } = await module.getCompilationInfo();
          kernel.failure = new Error(`A kernel did not compile: ${messages[0]?.message ?? error.message}`);
        },
      )
      .finally(() => (kernel.pending = undefined));
    return kernel;
  }

  /** @param {Kernel} kernel @param {number} groups
   * @param {Uint32Array} parameters need only last for the call; the first is the number of the first group
   * @param {Memory[]} memories @param {number} work roughly the bytes moved, or their equivalent in arithmetic */
  dispatch(kernel, groups, parameters, memories, work) {
    const slots = memories.map((memory) => this.buffers.slotOf(memory));
    const needs = [kernel, ...slots], words = this.#mustWait(needs) ? parameters.slice() : parameters;
    ++this.counts.launches;
    this.#enqueue(needs, () => {
      // A command that cannot run spoils only what stems from it.
      const failure = (needs.find((one) => one.failure) ?? memories.find((one) => one.failure))?.failure;
      if (!failure) return this.#encode(kernel, groups, words, slots, work);
      for (const [i, memory] of memories.entries()) if (kernel.writes[i] && memory !== this.status) memory.failure = failure;
    });
  }

  /** @param {Memory} memory @param {Uint8Array} bytes need only last for the call @param {number} offset in whole words */
  write(memory, bytes, offset = 0) {
    const slot = this.buffers.slotOf(memory), mustWait = this.#promised.has(slot);
    let words = /** @type {Uint8Array<ArrayBuffer>} */ (bytes);
    if (bytes.length % 4 !== 0 || mustWait) (words = new Uint8Array(roundUp(bytes.length, 4))).set(bytes);
    const run = () => {
      this.#submit();
      // The buffer may yet turn out not to exist, which its readers will hear.
      this.device.pushErrorScope("validation");
      this.device.queue.writeBuffer(slot.buffer, offset, words);
      this.device.popErrorScope().catch(() => {});
    };
    // It overtakes commands that do not use the buffer, so that weights never wait in a copy.
    mustWait ? this.#enqueue([slot], run) : run();
  }

  /** The first bytes of `memory` after all commands so far. It rejects if one of them met bad data.
   * @param {Memory} memory @param {number} bytes */
  async read(memory, bytes) {
    const size = STATUS_BYTES + roundUp(bytes, 4), isSmall = size <= SMALL_READ;
    const copy = (isSmall && this.#smallReads.pop()) ||
      this.device.createBuffer({ size: isSmall ? SMALL_READ : size, usage: MAP_READ | COPY_DST });
    const status = this.buffers.slotOf(this.status).buffer;
    try {
      await this.copyOut(memory, bytes, copy, STATUS_BYTES, (encoder) => {
        encoder.copyBufferToBuffer(status, 0, copy, 0, STATUS_BYTES);
        encoder.clearBuffer(status);
      });
      await Promise.all([copy.mapAsync(MAP_READ, 0, size).catch((error) => this.#explain(error)), this.#validation]);
      if (this.failure) throw this.failure;
    } catch (error) {
      copy.destroy();
      throw error;
    }
    const mapped = copy.getMappedRange(0, size), contents = mapped.slice(STATUS_BYTES, STATUS_BYTES + bytes);
    const [code, limit] = new Uint32Array(mapped, 0, 2), [index] = new BigInt64Array(mapped, 8, 1);
    copy.unmap();
    isSmall ? this.#smallReads.push(copy) : copy.destroy();
    if (code) throw new RangeError(this.#faultMessage(code).replace("{index}", `${index}`).replace("{size}", `${limit}`));
    return contents;
  }

  /** Resolves once the copy is submitted.
   * @param {Memory} memory @param {number} bytes @param {GPUBuffer} to @param {(encoder: GPUCommandEncoder) => void} [more]
   * @returns {Promise<void>} */
  copyOut(memory, bytes, to, offset = 0, more) {
    const slot = this.buffers.slotOf(memory);
    return new Promise((resolve, reject) =>
      this.#enqueue([slot, this.buffers.slotOf(this.status)], () => {
        const failure = this.failure ?? slot.failure ?? memory.failure;
        if (failure) return reject(failure);
        const batch = this.#begin();
        batch.pass?.end();
        batch.pass = undefined;
        batch.encoder.copyBufferToBuffer(slot.buffer, 0, to, offset, roundUp(bytes, 4));
        more?.(batch.encoder);
        resolve(this.#submit());
      }),
    );
  }

  /** Destroys its own buffers and those of `memories`. Later reads reject with `reason`.
   * @param {Memory[]} memories @param {Error} reason */
  close(memories, reason) {
    this.failure = reason;
    this.#batch = undefined;
    this.#forgetBindGroups();
    for (const { slot } of [this.status, ...memories]) slot?.buffer.destroy();
    for (const buffer of [this.#parameters, ...this.#smallReads]) buffer.destroy();
  }

  /** A read can fail a moment before the loss is announced. @param {Error} error */
  async #explain(error) {
    await Promise.race([this.device.lost, new Promise((resolve) => setTimeout(resolve, 1000))]);
    throw this.failure ?? new Error(`The GPU's result could not be read, perhaps for lack of memory: ${error.message}`);
  }

  /** @param {Awaited[]} needs */
  #mustWait(needs) {
    return this.#backlog.length > 0 || needs.some((one) => one.pending);
  }

  /** @param {Awaited[]} needs @param {() => void} run */
  #enqueue(needs, run) {
    if (!this.#mustWait(needs)) return run();
    for (const one of needs) this.#promised.add(one);
    if (this.#backlog.push({ needs, run }) === 1) void this.#catchUp();
  }

  async #catchUp() {
    for (const { needs, run } of this.#backlog) {
      for (const one of needs) if (one.pending) await one.pending;
      run();
    }
    this.#backlog = [];
    this.#promised.clear();
  }

  #begin() {
    if (!this.#batch) queueMicrotask(() => this.#submit());
    return (this.#batch ??= { encoder: this.device.createCommandEncoder(), bytes: 0, work: 0, count: 0 });
  }

  /** A long launch is cut into slices of groups.
   * @param {Kernel} kernel @param {number} groups @param {Uint32Array} parameters @param {Slot[]} slots @param {number} work */
  #encode(kernel, groups, parameters, slots, work) {
    const bindGroup = this.#bindGroup(kernel, slots), each = work / groups + 1;
    const slice = Math.min(Math.max(Math.floor(BATCH_WORK / each), FEWEST_GROUPS), MOST_GROUPS);
    for (let first = 0; first < groups; first += slice) {
      const count = Math.min(slice, groups - first);
      if (this.#batch && this.#batch.work + each * count > BATCH_WORK) this.#submit();
      const batch = this.#begin(), pass = (batch.pass ??= batch.encoder.beginComputePass());
      this.#words.set(parameters, batch.bytes / 4);
      this.#words[batch.bytes / 4] += first;
      pass.setPipeline(/** @type {GPUComputePipeline} */ (kernel.pipeline));
      pass.setBindGroup(0, bindGroup, [batch.bytes]);
      pass.dispatchWorkgroups(count);
      batch.bytes += roundUp(parameters.byteLength, PARAMETER_ALIGNMENT);
      batch.work += each * count;
      if (++batch.count >= BATCH_COMMANDS || batch.bytes + MOST_PARAMETER_BYTES > PARAMETER_SPACE) this.#submit();
    }
  }

  /** A loop gets the same buffers back in each round, so its bind groups recur.
   * @param {Kernel} kernel @param {Slot[]} slots */
  #bindGroup(kernel, slots) {
    if (this.#bindGroupCount >= MOST_BIND_GROUPS) this.#forgetBindGroups();
    const leaf = slots.reduce(branch, branch(this.#bindGroups, kernel));
    if (leaf.group) return leaf.group;
    const resources = [{ buffer: this.#parameters, size: MOST_PARAMETER_BYTES }, ...slots.map(({ buffer }) => ({ buffer }))];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    ++this.#bindGroupCount;
    return (leaf.group = this.device.createBindGroup({ layout: kernel.layout, entries }));
  }

  #forgetBindGroups() {
    this.#bindGroups = {};
    this.#bindGroupCount = 0;
  }

  #submit() {
    const { device } = this, batch = this.#batch;
    if (!batch) return;
    this.#batch = undefined;
    ++this.counts.submits;
    // WebGPU would drop a faulty submit in silence, and later reads would give stale numbers.
    device.pushErrorScope("validation");
    batch.pass?.end();
    device.queue.writeBuffer(this.#parameters, 0, this.#words, 0, batch.bytes / 4);
    device.queue.submit([batch.encoder.finish()]);
    this.#validation = device.popErrorScope().then(
      (error) => error && (this.failure ??= new Error(`WebGPU refused some work, so no result can be trusted: ${error.message}`)),
      () => {},
    );
  }
}
