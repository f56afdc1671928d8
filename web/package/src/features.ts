// WebGPU leaves open how float16 rounds and which threads share a subgroup, so each feature is tried first.
import type { Core, Named } from "./core.js";

export const FEATURES: { name: GPUFeatureName; flag: Named }[] = [
  { name: "shader-f16", flag: "lang::kFloat16" },
  { name: "subgroups", flag: "lang::kSubgroups" },
];

/** What the probe of `feature` writes when kernels use `features`. Empty if it does not compile. */
async function probe(core: Core, feature: number, features: number): Promise<string> {
  const inputs = core.constant("Probe::kInputs"), length = inputs + core.constant("Probe::kOutputs");
  let state = 1;
  const words = Uint32Array.from({ length }, (_, i) => (i < inputs ? ((state ^= state << 13), (state ^= state >>> 17), (state ^= state << 5)) : 0));
  const block = core.allocate(words.byteLength);
  core.exports.use(features);
  core.gpu.write(core.memoryOf(block), new Uint8Array(words.buffer));
  core.call("probe", { storage: { block }, dtype: "int32", offset: 0, shape: [length], strides: [1] }, feature);
  const written = await core.read(block, words.byteLength).catch(() => new ArrayBuffer(0));
  core.release(block);
  return `${new Uint32Array(written)}`;
}

export async function useSoundFeatures(core: Core): Promise<void> {
  const offered = FEATURES.filter(({ name }) => core.gpu.device.features.has(name)).map(({ name, flag }) => ({ name, bit: core.constant(flag) }));
  const results = await Promise.all(offered.map(({ bit }) => Promise.all([probe(core, bit, bit), probe(core, bit, 0)])));
  const sound = offered.filter((_, i) => results[i][0] === results[i][1]);
  core.features = sound.map(({ name }) => name);
  core.exports.use(sound.reduce((bits, { bit }) => bits | bit, 0));
}
