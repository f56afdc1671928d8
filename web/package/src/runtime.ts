// What users call to open the GPU and to watch it.
import { core, open } from "./device.js";
import { declared } from "./operator.js";
import { defineType } from "./signature.js";

declare module "./signature_types.js" {
  interface Types {
    GPU: GPU;
    GPUDevice: GPUDevice;
    Stats: Record<"launches" | "compiles" | "submits" | "allocated_bytes" | "cached_bytes", number> & { features: string[] };
  }
}
defineType("GPU", (x) => x instanceof Object && "requestAdapter" in x);
defineType("GPUDevice", (x) => x instanceof Object && "createBuffer" in x);

/**
 * Opens the GPU, and resolves to its device. Call it first, and again if that device is lost. `device` is one to share with other
 * code. `gpu` takes the place of `navigator.gpu`: in Node, it is `create([])` of the package `webgpu`.
 */
export const init = declared("init", "(*, device: GPUDevice = null, gpu: GPU = null) => Promise<GPUDevice>")(({ device, gpu }) =>
  open(device, gpu ?? globalThis.navigator?.gpu));

/** Resolves when all work so far is done, or rejects with its error. */
export const synchronize = declared("synchronize", "() => Promise<void>")(async () => void (await core().read(0, 0)));

/** Gives the buffers that no tensor uses back to the GPU. */
export const empty_cache = declared("empty_cache", "() => void")(() => core().gpu.buffers.trim());

/** Counts of work and of memory, and the optional features of WebGPU that kernels use. */
export const stats = declared("stats", "() => Stats")(() => {
  const { counts, buffers } = core().gpu;
  return { ...counts, allocated_bytes: buffers.allocated, cached_bytes: buffers.cached, features: [...core().features] };
});
