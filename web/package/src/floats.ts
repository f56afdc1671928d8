// Casts between floats on the host, for weights on their way to the GPU. There they would first need room as they are stored.

export type Float = "float16" | "bfloat16" | "float32";

const INFINITY = 0x7f800000, HALF_REBIAS = (127 - 15) << 23, LEAST_NORMAL_HALF = HALF_REBIAS + (1 << 23);

/** Drops `count` bits, rounding to nearest even. */
const roundedOff = (bits: number, count: number): number => (bits + (1 << (count - 1)) - 1 + ((bits >>> count) & 1)) >>> count;

function fromHalf(bits: number): number {
  const exponent = (bits >> 10) & 31, fraction = bits & 1023, sign = bits >> 15 ? -1 : 1;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? fraction + 1024 : 2 * fraction) * (1 << exponent) * 2 ** -25;
}

/** `bytes` must be aligned for their elements. */
function widened({ buffer, byteOffset, length }: Uint8Array, from: Float | "float64"): Float32Array {
  if (from === "float32") return new Float32Array(buffer, byteOffset, length / 4);
  if (from === "float64") return new Float32Array(new Float64Array(buffer, byteOffset, length / 8));
  const halves = new Uint16Array(buffer, byteOffset, length / 2), values = new Float32Array(halves.length), words = new Uint32Array(values.buffer);
  if (from === "float16") for (let i = 0; i < halves.length; ++i) values[i] = fromHalf(halves[i]);
  else for (let i = 0; i < halves.length; ++i) words[i] = halves[i] << 16;
  return values;
}

function narrowed(values: Float32Array, to: "float16" | "bfloat16"): Uint16Array {
  const words = new Uint32Array(values.buffer, values.byteOffset, values.length), halves = new Uint16Array(words.length);
  for (let i = 0; i < words.length; ++i) {
    const magnitude = words[i] & 0x7fffffff, sign = (words[i] >>> 16) & 0x8000;
    if (magnitude > INFINITY) halves[i] = 0x7fff;
    else if (to === "bfloat16") halves[i] = sign | roundedOff(magnitude, 16);
    else if (magnitude >= LEAST_NORMAL_HALF) halves[i] = sign | Math.min(roundedOff(magnitude - HALF_REBIAS, 13), 0x7c00);
    // The sum has no bits below the point, so it is rounded to nearest even.
    else halves[i] = sign | (Math.abs(values[i]) * 2 ** 24 + 2 ** 52 - 2 ** 52);
  }
  return halves;
}

/** It rounds as PyTorch does, which is through float32. */
export function cast(bytes: Uint8Array, from: Float | "float64", to: Float): Uint8Array {
  const values = widened(bytes.byteOffset % 8 === 0 ? bytes : new Uint8Array(bytes), from);
  const { buffer, byteOffset, byteLength } = to === "float32" ? values : narrowed(values, to);
  return new Uint8Array(buffer, byteOffset, byteLength);
}
