// A model exported by anygpu. model.d.ts describes it.
import { open } from "./loader.js";

/** Written out, so that a bundler finds the files. @param {string} name */
function beside(name) {
  if (name === "manifest.json") return new URL("./manifest.json", import.meta.url);
  if (name === "weights.safetensors") return new URL("./weights.safetensors", import.meta.url);
  return new URL(`./kernels/${name.replace(/\D/g, "")}.wgsl`, import.meta.url);
}

/** @param {import("./manifest.js").Options | string | URL} options */
export const load = (options = {}) => open(options, beside);
