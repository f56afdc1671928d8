// Replays recorded kernel launches.
import { bytesOf } from "./safetensors.js";

/** @import {Memory} from "./buffers.js" */
/** @import {Gpu, Kernel} from "./gpu.js" */
/** @import {Plan, Port, Values} from "./manifest.js" */

export const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  float16: Uint16Array, bfloat16: Uint16Array, float32: Float32Array, complex64: Float32Array,
};

/** @param {Port} port @param {ArrayBuffer} bytes @returns {Values} */
export const valuesOf = (port, bytes) => new ARRAYS[port.dtype](bytes);
/** A recording's buffers. Kernels report bad data in the first. @param {Gpu} gpu @param {number[]} sizes */
export const allocate = (gpu, sizes) => [gpu.status, ...sizes.slice(1).map((bytes) => gpu.buffers.zeros(bytes))];

/** @param {Gpu} gpu @param {Plan} plan @param {Kernel[]} kernels @param {Memory[]} memories */
export function program(gpu, plan, kernels, memories) {
  const steps = plan.steps.map(({ kernel, groups, parameters, buffers, work }) => {
    const bound = buffers.map((i) => memories[i]);
    work ??= bound.reduce((sum, { bytes }) => sum + bytes, 0);
    return { kernel: kernels[kernel], groups, parameters: Uint32Array.from(parameters), bound, work };
  });
  /** All is queued before the first wait, so calls that overlap run in their order.
   * @param {ArrayBufferView[]} inputs @param {Port[]} outputs */
  return async (inputs, outputs) => {
    if (gpu.failure) throw gpu.failure;
    inputs.forEach((x, i) => gpu.write(memories[plan.inputs[i]], new Uint8Array(x.buffer, x.byteOffset, x.byteLength)));
    for (const { kernel, groups, parameters, bound, work } of steps) gpu.dispatch(kernel, groups, parameters, bound, work);
    if (outputs.length === 0) await gpu.read(gpu.status, 0);
    return Promise.all(outputs.map(async (port, i) => valuesOf(port, await gpu.read(memories[plan.outputs[i]], bytesOf(port)))));
  };
}
