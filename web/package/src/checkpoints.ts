// A safetensors file is flat. A nested checkpoint's tensors go in it under their paths, and the rest as JSON in its metadata.
import { described, isPlain } from "./signature.js";
import { Tensor } from "./tensor.js";

const OUTLINE = "anygpu.outline";

/** Each object says what it stands for, so that no key of the user's can be mistaken. */
type Outline = null | boolean | number | string | Outline[] | { tensor: string } | { number: string } | { object: [string, Outline][] };

/** The tensors by their paths, and the metadata from which `nested` puts them back. A flat state needs none. */
export function flattened(checkpoint: object): { tensors: Map<string, Tensor>; metadata: Record<string, string> } {
  const tensors = new Map<string, Tensor>();
  function outlined(value: unknown, path: string[]): Outline {
    const name = path.join(".");
    if (value instanceof Tensor) {
      if (tensors.has(name) || name === "__metadata__") throw new TypeError(`A tensor cannot be saved under the key ${name}, which is taken.`);
      tensors.set(name, value);
      return { tensor: name };
    }
    if (typeof value === "number" && !Number.isFinite(value)) return { number: `${value}` };
    if (value === null || typeof value === "number" || typeof value === "boolean" || typeof value === "string") return value;
    if (Array.isArray(value)) return Array.from(value, (item, i) => outlined(item, [...path, `${i}`]));
    if (!(value instanceof Map) && !isPlain(value))
      throw new TypeError(`save takes a state_dict(), or tensors and plain data, but ${name || "this"} is ${described(value)}.`);
    const entries: [unknown, unknown][] = value instanceof Map ? [...value] : Object.entries(value);
    return { object: entries.map(([key, item]) => {
      if (typeof key !== "string") throw new TypeError(`Nothing can be saved under the key ${described(key)}, which is no text.`);
      return [key, outlined(item, [...path, key])];
    }) };
  }
  if (typeof checkpoint !== "object" || checkpoint === null || checkpoint instanceof Tensor)
    throw new TypeError(`save takes tensors by name, such as a state_dict(), not ${described(checkpoint)}.`);
  const outline = JSON.stringify(outlined(checkpoint, []));
  const isFlat = (checkpoint instanceof Map ? [...checkpoint.values()] : Object.values(checkpoint)).every((value) => value instanceof Tensor);
  return { tensors, metadata: isFlat ? {} : { [OUTLINE]: outline } };
}

/** Tensors that were not loaded are left out of their objects. */
export function nested(tensors: Map<string, Tensor | Tensor[]>, { [OUTLINE]: outline }: Record<string, string>): unknown {
  function filled(part: Outline): unknown {
    if (typeof part !== "object" || part === null) return part;
    if (Array.isArray(part)) return part.map(filled);
    if ("tensor" in part) return tensors.get(part.tensor);
    if ("number" in part) return Number(part.number);
    return Object.fromEntries(part.object.map(([key, item]) => [key, filled(item)]).filter(([, item]) => item !== undefined));
  }
  return outline === undefined ? Object.fromEntries(tensors) : filled(JSON.parse(outline));
}
