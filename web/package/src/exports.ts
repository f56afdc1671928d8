import { open } from "../../loader.js";
import type { Options } from "../../manifest.js";
import { core } from "./device.js";

/** Opens a folder from Python's `export_web`, on the device of `init`. */
export function load_export(url: string | URL, options: Pick<Options, "weights" | "onProgress"> = {}): ReturnType<typeof open> {
  return open({ ...options, url, device: core().gpu.device });
}
