/** Of each dtype: its name in the kernels, an element's bytes, and its kind. */
export const DTYPES = {
  bool: { code: "DType::Bool", bytes: 1, kind: 0 },
  uint8: { code: "DType::U8", bytes: 1, kind: 1 },
  int8: { code: "DType::I8", bytes: 1, kind: 1 },
  int16: { code: "DType::I16", bytes: 2, kind: 1 },
  int32: { code: "DType::I32", bytes: 4, kind: 1 },
  int64: { code: "DType::I64", bytes: 8, kind: 1 },
  float16: { code: "DType::F16", bytes: 2, kind: 2 },
  bfloat16: { code: "DType::BF16", bytes: 2, kind: 2 },
  float32: { code: "DType::F32", bytes: 4, kind: 2 },
} as const;

export type DType = keyof typeof DTYPES;
export type Values = Uint8Array | Int8Array | Int16Array | Int32Array | BigInt64Array | Float32Array;

/** 16-bit floats cross as float32. */
export const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  float16: Float32Array,
  bfloat16: Float32Array,
  float32: Float32Array,
} as const;

export const isFloating = (dtype: DType): boolean => DTYPES[dtype].kind === 2;

export function checkedDType(dtype: DType): DType {
  if (Object.hasOwn(DTYPES, dtype)) return dtype;
  throw new TypeError(`There is no dtype "${dtype}". The dtypes are ${Object.keys(DTYPES).join(", ")}.`);
}

/** Throws if a dtype of integers has no room for the number. As in PyTorch, uint8 wraps a negative one. */
export function checkFits(x: number | boolean | bigint, dtype: DType): void {
  const { kind, bytes } = DTYPES[dtype], limit = dtype === "uint8" ? 256 : 2 ** (8 * bytes - 1);
  if (kind !== 1 || typeof x === "boolean") return;
  if (!(x < limit && x >= (dtype === "uint8" ? 1 - limit : -limit))) throw new RangeError(`${x} does not fit in ${dtype}.`);
}

export function floats(dtype: DType): DType {
  if (!isFloating(dtype)) throw new TypeError(`This operator takes floats, not ${dtype}.`);
  return dtype;
}

export function promote(a: DType, b: DType): DType {
  const first = DTYPES[a], second = DTYPES[b];
  if (a === b || first.kind !== second.kind) return first.kind > second.kind ? a : b;
  if (first.bytes !== second.bytes) return first.bytes > second.bytes ? a : b;
  return isFloating(a) ? "float32" : "int16";
}

/** JavaScript has one kind of number, so a whole one counts as an integer. */
export function dtypeOfNumber(x: number | boolean): DType {
  return typeof x === "boolean" ? "bool" : Number.isSafeInteger(x) && !Object.is(x, -0) ? "int64" : "float32";
}

/** As in PyTorch, numbers and tensors without axes count only if their kind is higher. */
export function resultType(operands: readonly (number | boolean | { dtype: DType; shape: Readonly<number[]> })[]): DType {
  const ranks: (DType | undefined)[] = [];
  for (const x of operands) {
    const rank = typeof x !== "object" ? 2 : x.shape.length === 0 ? 1 : 0;
    const dtype = typeof x === "object" ? x.dtype : dtypeOfNumber(x);
    ranks[rank] = promote(ranks[rank] ?? dtype, dtype);
  }
  return (ranks as DType[]).reduce((best, next) => (DTYPES[next].kind > DTYPES[best].kind ? next : best));
}
