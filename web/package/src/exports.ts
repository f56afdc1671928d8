import { open } from "../../loader.js";
import { core } from "./device.js";
import { SOURCE } from "./files.js";
import { declared } from "./operator.js";

declare module "./signature_types.js" {
  interface Types {
    Export: Awaited<ReturnType<typeof open>>;
  }
}

/** Opens a folder from Python's `export_web`, on the device of `init`. In Node, `url` may be a path. */
export const load_export = declared("load_export", `(url: string | URL, *, weights: ${SOURCE} = null,
    onProgress: OnProgress = null) => Promise<Export>`)(({ url, weights, onProgress }) =>
  open({ url, weights: weights ?? undefined, onProgress: onProgress ?? undefined, device: core().gpu.device }));
