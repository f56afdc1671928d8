// Replays recorded kernel launches on WebGPU.

/** @import {Plan, Port, Values} from "./manifest.js" */

/** Of each dtype: its array, its name in safetensors, and the bytes of an element. */
export const DTYPES = /** @type {const} */ ({
  bool: [Uint8Array, "BOOL", 1],
  uint8: [Uint8Array, "U8", 1],
  int8: [Int8Array, "I8", 1],
  int16: [Int16Array, "I16", 2],
  int32: [Int32Array, "I32", 4],
  int64: [BigInt64Array, "I64", 8],
  float16: [Uint16Array, "F16", 2],
  bfloat16: [Uint16Array, "BF16", 2],
  float32: [Float32Array, "F32", 4],
  complex64: [Float32Array, "C64", 8],
});

// GPUBufferUsage and GPUMapMode, which exist only where WebGPU does.
const MAP_READ = 1, COPY_SRC = 4, COPY_DST = 8, UNIFORM = 64, STORAGE = 128;
const UNIFORM_ALIGNMENT = 256, FAULT_BYTES = 16;

/** @param {number} bytes @param {number} unit */
const roundUp = (bytes, unit) => Math.ceil(bytes / unit) * unit;
/** @param {Port} port */
export const bytesOf = (port) => port.shape.reduce((a, b) => a * b, DTYPES[port.dtype][2]);
/** @param {Port} port @param {ArrayBuffer} bytes @returns {Values} */
export const valuesOf = (port, bytes) => new DTYPES[port.dtype][0](bytes);

/** @param {URL} url */
export async function fetchFile(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`Could not fetch ${response.url}: status ${response.status}`);
  return response;
}

export class Gpu {
  /** Asks for more than WebGPU's default limits only where the buffers or the plans need it.
   * @param {number[]} sizes @param {Plan[]} plans @param {GPUDevice} [shared] */
  static async open(sizes, plans, shared) {
    if (shared) return new Gpu(shared, shared.adapterInfo);
    if (!navigator.gpu) throw new Error("This browser has no WebGPU, or the page is not on HTTPS or localhost.");
    const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
    if (!adapter) throw new Error("WebGPU found no GPU that this browser may use.");
    const largest = roundUp(sizes.reduce((a, b) => Math.max(a, b), 0), 4);
    const bindings = plans.flatMap((plan) => plan.steps).reduce((a, step) => Math.max(a, step.buffers.length), 0);
    /** @type {Record<string, number>} */
    const requiredLimits = {};
    for (const [limit, needed, standard] of /** @type {const} */ ([
      ["maxStorageBufferBindingSize", largest, 2 ** 27],
      ["maxBufferSize", largest, 2 ** 28],
      ["maxStorageBuffersPerShaderStage", bindings, 8],
    ])) {
      if (needed <= standard) continue;
      if (needed > adapter.limits[limit])
        throw new Error(`The model needs a ${limit} of ${needed}, but this GPU offers ${adapter.limits[limit]}.`);
      requiredLimits[limit] = needed;
    }
    return new Gpu(await adapter.requestDevice({ requiredLimits }), adapter.info);
  }

  /** @param {GPUDevice} device @param {GPUAdapterInfo} info */
  constructor(device, info) {
    this.device = device;
    this.info = info;
    /** @type {Error | undefined} */
    this.loss = undefined;
    device.lost.then(({ message }) => (this.loss ??= new Error(`The GPU device was lost; load again. ${message}`)));
  }

  /** @param {string} code */
  compile(code) {
    const module = this.device.createShaderModule({ code });
    return this.device.createComputePipelineAsync({ layout: "auto", compute: { module } }).catch(async (error) => {
      const { messages } = await module.getCompilationInfo();
      throw new Error(`A kernel did not compile: ${messages[0]?.message ?? error.message}`);
    });
  }

  /** @param {number} bytes */
  buffer(bytes, usage = STORAGE | COPY_SRC) {
    return this.device.createBuffer({ size: roundUp(Math.max(bytes, 16), 4), usage: usage | COPY_DST });
  }

  /** @param {GPUBuffer} buffer @param {ArrayBufferView} values */
  write(buffer, values) {
    const padded = new Uint8Array(roundUp(values.byteLength, 4));
    padded.set(new Uint8Array(values.buffer, values.byteOffset, values.byteLength));
    this.device.queue.writeBuffer(buffer, 0, padded);
  }

  /** The first bytes of each buffer, as they are at this place in the queue.
   * @param {[GPUBuffer, number][]} parts */
  read(parts) {
    const encoder = this.device.createCommandEncoder();
    const copies = parts.map(([buffer, bytes]) => {
      const copy = this.buffer(bytes, MAP_READ);
      encoder.copyBufferToBuffer(buffer, 0, copy, 0, roundUp(bytes, 4));
      return copy;
    });
    this.device.queue.submit([encoder.finish()]);
    return Promise.all(
      copies.map(async (copy, i) => {
        await copy.mapAsync(MAP_READ);
        const bytes = copy.getMappedRange().slice(0, parts[i][1]);
        copy.destroy();
        return bytes;
      }),
    );
  }

  /** WebGPU reports errors aside and carries on, so this throws those of `action`, which must not await.
   * @template T @param {() => T} action @returns {Promise<Awaited<T>>} */
  async guard(action) {
    const kinds = /** @type {const} */ (["validation", "internal", "out-of-memory"]);
    for (const kind of kinds) this.device.pushErrorScope(kind);
    const work = (async () => action())();
    const scopes = Promise.all(kinds.map(() => this.device.popErrorScope()));
    const [outcome, errors] = await Promise.allSettled([work, scopes]);
    // A read can fail a moment before the loss is announced.
    if (outcome.status === "rejected" && outcome.reason?.name === "AbortError")
      await Promise.race([this.device.lost, new Promise((resolve) => setTimeout(resolve, 1000))]);
    if (this.loss) throw this.loss;
    const error = errors.status === "fulfilled" && errors.value.find(Boolean);
    if (error) throw new Error(`WebGPU failed: ${error.message}`);
    return await work;
  }
}

export class Program {
  /** Buffer 0 is where kernels report bad data, by its place in `faults`.
   * @param {Gpu} gpu @param {Plan} plan @param {GPUComputePipeline[]} pipelines @param {GPUBuffer[]} buffers
   * @param {string[]} faults */
  constructor(gpu, plan, pipelines, buffers, faults) {
    this.gpu = gpu;
    this.plan = plan;
    this.buffers = buffers;
    this.faults = faults;
    const room = plan.steps.map((step) => roundUp(4 * step.parameters.length, UNIFORM_ALIGNMENT));
    const words = new Uint32Array(room.reduce((a, b) => a + b, 0) / 4);
    const parameters = gpu.buffer(words.byteLength, UNIFORM);
    let offset = 0;
    this.launches = plan.steps.map((step, i) => {
      words.set(step.parameters, offset / 4);
      const pipeline = pipelines[step.kernel];
      const resources = [{ buffer: parameters, offset, size: room[i] }, ...step.buffers.map((b) => ({ buffer: buffers[b] }))];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      offset += room[i];
      const bindings = gpu.device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
      return { pipeline, bindings, groups: step.groups };
    });
    gpu.write(parameters, words);
  }

  /** All is queued before the first wait, so calls that overlap run in their order.
   * @param {ArrayBufferView[]} inputs @param {Port[]} outputs */
  async run(inputs, outputs) {
    const { gpu, plan, buffers } = this;
    const [fault, ...results] = await gpu.guard(() => {
      inputs.forEach((values, i) => gpu.write(buffers[plan.inputs[i]], values));
      const encoder = gpu.device.createCommandEncoder();
      encoder.clearBuffer(buffers[0]);
      const pass = encoder.beginComputePass();
      for (const { pipeline, bindings, groups } of this.launches) {
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, bindings);
        pass.dispatchWorkgroups(groups);
      }
      pass.end();
      gpu.device.queue.submit([encoder.finish()]);
      /** @type {[GPUBuffer, number][]} */
      const parts = outputs.map((port, i) => [buffers[plan.outputs[i]], bytesOf(port)]);
      return gpu.read([[buffers[0], FAULT_BYTES], ...parts]);
    });
    const [code, size] = new Uint32Array(fault), index = new BigInt64Array(fault)[1];
    if (code) throw new RangeError(this.faults[code - 1].replace("{index}", `${index}`).replace("{size}", `${size}`));
    return outputs.map((port, i) => valuesOf(port, results[i]));
  }
}
