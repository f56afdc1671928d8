// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

/** @import {Progress} from "./manifest.js" */
/** @typedef {{name: string, dtype: string, shape: readonly number[]}} Entry */
/** @typedef {(piece: Uint8Array, offset: number) => void} Sink Takes a tensor's bytes, which last only for the call. */
/** @typedef {(entries: Entry[], metadata: Record<string, string>) => (Sink | undefined)[]} Receiver */

/** Of each dtype: its name in a file, and the bytes of an element. @type {Record<string, [string, number]>} */
const DTYPES = {
  bool: ["BOOL", 1], uint8: ["U8", 1], int8: ["I8", 1], int16: ["I16", 2], int32: ["I32", 4], int64: ["I64", 8],
  float16: ["F16", 2], bfloat16: ["BF16", 2], float32: ["F32", 4], float64: ["F64", 8], complex64: ["C64", 8],
};
const LONGEST_HEADER = 1e8, PIECE = 1 << 20, SIGNATURE = 64;
const CONVERT = "Convert it in Python, with safetensors.torch.save_file.";
/** What people get in place of weights, by its first bytes. @type {[RegExp, string][]} */
const OTHER_FILES = [
  [/^$/, "it is empty."],
  [/^(\xef\xbb\xbf)?\s*</, "it is an HTML or XML page, such as a server's error page. Check the URL."],
  [/^version https:\/\/git-lfs/, "it is a Git LFS pointer. Run `git lfs pull`, or use the URL of the real file."],
  [/^PK\x03\x04/, `it is a zip archive, as Python's torch.save and NumPy's savez write. ${CONVERT}`],
  [/^\x80[\x02-\x05]/, `it is a Python pickle. ${CONVERT}`],
  [/^\x93NUMPY/, `it is a NumPy array. ${CONVERT}`],
  [/^GGUF/, "it is a GGUF file."],
  [/^\x1f\x8b/, "it is compressed with gzip."],
  [/^\s*{\s*"/, "it is JSON, such as an error message or the index of a model in several files."],
];

/** @param {Omit<Entry, "name">} entry */
export const bytesOf = ({ dtype, shape }) => shape.reduce((a, b) => a * b, DTYPES[dtype][1]);
/** @param {string} why */
const damaged = (why) => new Error(`The weights are not a whole safetensors file: ${why}`);
/** @param {unknown} list */
const areSizes = (list) => Array.isArray(list) && list.every((x) => Number.isSafeInteger(x) && x >= 0);

/** Decodes a file as it arrives, and holds only one piece of it. */
export class Decoder {
  /** What is still to come, with the next part last. @type {{name: string, length: number, sink?: Sink}[]} */
  #parts = [{ name: "its header", length: 8, sink: (piece) => this.#expectHeader(piece) }];
  #piece = new Uint8Array(PIECE);
  /** The bytes of the next part that its sink has had, and those that wait in `#piece`. */
  #given = 0;
  #held = 0;
  #signature = "";
  #progress = { loaded: 0, total: 0 };
  #receiver;
  #report;

  /** @param {Receiver} receiver is told what the file holds, and says where each tensor goes
   * @param {(progress: Progress) => void} [report] */
  constructor(receiver, report) {
    this.#receiver = receiver;
    this.#report = report;
  }

  /** @param {Uint8Array} chunk */
  push(chunk) {
    this.#signature += String.fromCharCode(...chunk.subarray(0, SIGNATURE - this.#signature.length));
    for (let part; (part = this.#parts.at(-1)); ) {
      const length = Math.min(part.length - this.#given, PIECE), taken = chunk.subarray(0, length - this.#held), offset = this.#given;
      chunk = chunk.subarray(taken.length);
      if (taken.length < length) this.#piece.set(taken, this.#held);
      if ((this.#held += taken.length) < length) return;
      this.#held = 0;
      if ((this.#given += length) === part.length) this.#parts.pop(), (this.#given = 0);
      const progress = this.#progress, isTensor = progress.total > 0;
      part.sink?.(taken.length < length ? this.#piece.subarray(0, length) : taken, offset);
      if (isTensor && length > 0) this.#report?.({ ...progress, loaded: (progress.loaded += length) });
    }
    if (chunk.length > 0) throw damaged("it goes on after its last tensor.");
  }

  finish() {
    const part = this.#parts.at(-1);
    if (part) throw this.#unreadable(`it ends inside ${part.name}. Perhaps its download was cut short.`);
  }

  /** @param {string} why */
  #unreadable(why) {
    const hasHeader = this.#signature.slice(4, 9) === "\0\0\0\0{";
    const other = hasHeader ? undefined : OTHER_FILES.find(([start]) => start.test(this.#signature));
    return other ? new Error(`The weights are not a safetensors file: ${other[1]}`) : damaged(why);
  }

  /** @param {Uint8Array} word */
  #expectHeader(word) {
    const length = Number(new DataView(word.buffer, word.byteOffset).getBigUint64(0, true));
    if (length > LONGEST_HEADER) {
      // The first chunk may be too short to tell what the file is.
      const sink = () => { throw this.#unreadable("it does not begin with a header."); };
      return void this.#parts.push({ name: "its header", length: SIGNATURE - 8, sink });
    }
    const header = new Uint8Array(length);
    /** @type {Sink} */
    const sink = (piece, offset) => {
      header.set(piece, offset);
      if (offset + piece.length === length) this.#expectTensors(new TextDecoder().decode(header));
    };
    this.#parts.push({ name: "its header", length, sink });
  }

  /** @param {string} header */
  #expectTensors(header) {
    let metadata, described;
    try {
      ({ __metadata__: metadata, ...described } = JSON.parse(header));
    } catch {
      throw this.#unreadable("its header is not JSON.");
    }
    const entries = Object.entries(described).map(([name, description]) => {
      const { dtype: stored, shape, data_offsets: span } = description ?? {};
      if (typeof stored !== "string" || !areSizes(shape) || !areSizes(span) || !(span[0] <= span[1]))
        throw damaged(`its header does not describe ${name} as a tensor.`);
      const dtype = Object.keys(DTYPES).find((one) => DTYPES[one][0] === stored), length = span[1] - span[0];
      if (dtype && length !== bytesOf({ dtype, shape })) throw damaged(`${name} has ${length} bytes, which is wrong for ${dtype} [${shape}].`);
      return { name, dtype: dtype ?? stored, shape, begin: span[0], length };
    });
    const order = [...entries.keys()].sort((a, b) => entries[a].begin - entries[b].begin || entries[a].length - entries[b].length);
    for (const { name, begin, length } of order.map((i) => entries[i])) {
      if (begin !== this.#progress.total) throw damaged(`${name} does not begin where the tensor before it ends.`);
      this.#progress.total += length;
    }
    const sinks = this.#receiver(entries, metadata ?? {});
    this.#parts = order.reverse().map((i) => ({ ...entries[i], sink: sinks[i] }));
  }
}

/** A whole file. `read` is called for every entry before the first wait.
 * @template {Entry} T @param {T[]} entries @param {Record<string, string>} metadata @param {(entry: T) => Promise<ArrayBuffer>} read
 * @returns {Promise<Uint8Array<ArrayBuffer>>} */
export async function serialize(entries, metadata, read) {
  // Wide elements go first, so that all are aligned.
  const sorted = [...entries].sort((a, b) => DTYPES[b.dtype][1] - DTYPES[a.dtype][1]);
  let end = 0;
  const spans = sorted.map((entry) => [end, (end += bytesOf(entry))]);
  const described = sorted.map(({ name, dtype, shape }, i) => [name, { dtype: DTYPES[dtype][0], shape, data_offsets: spans[i] }]);
  const header = new TextEncoder().encode(JSON.stringify({ __metadata__: metadata, ...Object.fromEntries(described) }));
  const start = 8 + Math.ceil(header.length / 8) * 8, file = new Uint8Array(start + end).fill(" ".charCodeAt(0), 8, start);
  new DataView(file.buffer).setBigUint64(0, BigInt(start - 8), true);
  file.set(header, 8);
  await Promise.all(sorted.map(async (entry, i) => file.set(new Uint8Array(await read(entry)), start + spans[i][0])));
  return file;
}
