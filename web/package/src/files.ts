import { parse, serialize } from "../../safetensors.js";
import { DTYPES } from "./dtypes.js";
import type { DType } from "./dtypes.js";
import { fromBytes } from "./factories.js";
import type { StateDict } from "./nn/module.js";
import { checkedShape, countOf } from "./shapes.js";
import { bytesOf } from "./transfers.js";

/** The bytes of a safetensors file, with the values that the tensors have now. */
export async function save(state: StateDict): Promise<Uint8Array> {
  const entries = Object.entries(state).map(async ([name, x]) => {
    const bytes = new Uint8Array(await bytesOf(x));
    return [name, { dtype: DTYPES[x.dtype].stored, shape: x.shape.slice(), bytes }] as const;
  });
  return serialize({ tensors: new Map(await Promise.all(entries)), metadata: { format: "pt" } });
}

/** The tensors of a safetensors file. */
export function load(file: ArrayBuffer | Uint8Array): StateDict {
  const checked = [...parse(file instanceof Uint8Array ? file : new Uint8Array(file)).tensors].map(([name, stored]) => {
    const dtype = (Object.keys(DTYPES) as DType[]).find((one) => DTYPES[one].stored === stored.dtype);
    if (!dtype) throw new TypeError(`${name} is stored as ${stored.dtype}, which anygpu does not have in JavaScript.`);
    if (stored.bytes.length !== countOf(checkedShape(stored.shape)) * DTYPES[dtype].bytes)
      throw new RangeError(`${name} has ${stored.bytes.length} bytes, which is wrong for ${dtype} [${stored.shape}].`);
    return { name, ...stored, dtype };
  });
  return Object.fromEntries(checked.map(({ name, bytes, shape, dtype }) => [name, fromBytes(bytes, shape, dtype)]));
}
