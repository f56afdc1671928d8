// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

/** @typedef {{dtype: string, shape: number[], bytes: Uint8Array}} Stored */
/** @typedef {{tensors: Map<string, Stored>, metadata: Record<string, string>}} Contents */

/** @param {Uint8Array} file @returns {Contents} */
export function parse(file) {
  try {
    const start = 8 + Number(new DataView(file.buffer, file.byteOffset, file.length).getBigUint64(0, true));
    const { __metadata__: metadata = {}, ...entries } = JSON.parse(new TextDecoder().decode(file.subarray(8, start)));
    const tensors = new Map();
    for (const [name, { dtype, shape, data_offsets: [begin, end] }] of Object.entries(entries)) {
      if (start + end > file.length) throw new Error(`it ends inside ${name}`);
      tensors.set(name, { dtype, shape, bytes: file.subarray(start + begin, start + end) });
    }
    return { tensors, metadata };
  } catch (error) {
    throw new Error(`The weights are not a whole safetensors file: ${error}`);
  }
}

/** @param {Contents} contents */
export function serialize({ tensors, metadata }) {
  // Wide elements go first, so that all are aligned.
  const width = (/** @type {Stored} */ { shape, bytes }) => bytes.length / shape.reduce((a, b) => a * b, 1);
  const sorted = [...tensors].sort(([, a], [, b]) => width(b) - width(a));
  let end = 0;
  const entries = sorted.map(([name, { dtype, shape, bytes }]) => [name, { dtype, shape, data_offsets: [end, (end += bytes.length)] }]);
  const header = new TextEncoder().encode(JSON.stringify({ __metadata__: metadata, ...Object.fromEntries(entries) }));
  let offset = 8 + Math.ceil(header.length / 8) * 8;
  const file = new Uint8Array(offset + end).fill(" ".charCodeAt(0), 8, offset);
  new DataView(file.buffer).setBigUint64(0, BigInt(offset - 8), true);
  file.set(header, 8);
  for (const [, { bytes }] of sorted) {
    file.set(bytes, offset);
    offset += bytes.length;
  }
  return file;
}
