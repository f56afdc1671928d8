import { requestDevice } from "../../gpu.js";
import { Core } from "./core.js";
import { FEATURES, useSoundFeatures } from "./features.js";

export interface InitOptions {
  /** A device to share with other code. */
  device?: GPUDevice;
  /** Where to ask for one, if not of `navigator.gpu`. In Node, that is `create([])` of the package `webgpu`. */
  gpu?: GPU;
}

// Dawn's devices crash in Node once their `gpu` is collected.
let current: { core: Core; gpu?: GPU } | undefined;
let opening: Promise<GPUDevice> | undefined;

async function open(device: GPUDevice, gpu?: GPU): Promise<GPUDevice> {
  const core = await Core.open(device);
  await useSoundFeatures(core);
  current = { core, gpu };
  return device;
}

/** Opens the GPU, and resolves to its device. Call it first, and again if that device is lost. */
export async function init({ device, gpu = globalThis.navigator?.gpu }: InitOptions = {}): Promise<GPUDevice> {
  if (!current || current.core.gpu.failure) {
    opening ??= (async () => open(device ?? (await requestDevice(gpu, FEATURES.map(({ name }) => name))), gpu))();
    await opening.finally(() => (opening = undefined));
  }
  if (device && device !== core().gpu.device) throw new Error("anygpu is open on another device already.");
  return core().gpu.device;
}

export function core(): Core {
  if (!current) throw new Error("Call `await init()` before making tensors.");
  return current.core;
}

/** Resolves when all work so far is done, or rejects with its error. */
export async function synchronize(): Promise<void> {
  await core().read(0, 0);
}

/** Gives the buffers that no tensor uses back to the GPU. */
export function empty_cache(): void {
  core().gpu.buffers.trim();
}

export function stats(): Record<"launches" | "compiles" | "submits" | "allocated_bytes" | "cached_bytes", number> & { features: string[] } {
  const { counts, buffers } = core().gpu;
  return { ...counts, allocated_bytes: buffers.allocated, cached_bytes: buffers.cached, features: [...core().features] };
}
