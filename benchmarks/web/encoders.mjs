// The model of encoder.py, as an export and in onnxruntime-web. Each call waits for its result.
import { readFileSync } from "node:fs";

const beside = (name) => new URL(name, import.meta.url);
const { shape, tokens } = JSON.parse(readFileSync(beside("encoder.json"))), ids = BigInt64Array.from(tokens, BigInt);

export const open = () => {};
export const finish = () => {};
export const free = () => {};
export const read = (result) => result.at(-1);

export const workloads = {
  async export() {
    const model = await (await import("./encoder/model.js")).load();
    return async () => (await model.run(ids))[0];
  },
  async "onnxruntime-web"() {
    const ort = await import("onnxruntime-web/webgpu");
    ort.env.wasm.numThreads = 1;
    ort.env.wasm.wasmBinary = readFileSync(beside("node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify.wasm"));
    const session = await ort.InferenceSession.create(readFileSync(beside("encoder.onnx")), { executionProviders: ["webgpu"] });
    return async () => (await session.run({ ids: new ort.Tensor("int64", ids, shape) })).means.data;
  },
};
