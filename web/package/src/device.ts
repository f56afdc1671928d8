import { requestDevice } from "../../gpu.js";
import { Core } from "./core.js";
import { FEATURES, useSoundFeatures } from "./features.js";

// Dawn's devices crash in Node once their `gpu` is collected.
let current: { core: Core; gpu?: GPU } | undefined;
let opening: Promise<void> | undefined;

async function start(device: GPUDevice | null, gpu?: GPU): Promise<void> {
  const core = await Core.open(device ?? (await requestDevice(gpu, FEATURES.map(({ name }) => name))));
  await useSoundFeatures(core);
  current = { core, gpu };
}

/** Keeps the device that is open, unless it has been lost. */
export async function open(device: GPUDevice | null, gpu?: GPU): Promise<GPUDevice> {
  if (!current || current.core.gpu.failure) await (opening ??= start(device, gpu).finally(() => (opening = undefined)));
  if (device && device !== core().gpu.device) throw new Error("anygpu is open on another device already.");
  return core().gpu.device;
}

export function core(): Core {
  if (!current) throw new Error("Call `await init()` before making tensors.");
  return current.core;
}
