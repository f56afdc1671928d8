// PyTorch's constants. A missing one would be undefined, which stands for an argument that is left out.
export const bool = "bool", uint8 = "uint8", int8 = "int8", int16 = "int16", int32 = "int32", int64 = "int64";
export const float16 = "float16", bfloat16 = "bfloat16", float32 = "float32";
export const short = int16, int = int32, long = int64, half = float16, float = float32;

/** WebGPU has no such dtype, so it is refused by name. */
export const float64 = "float64", double = float64, uint16 = "uint16", uint32 = "uint32", uint64 = "uint64";
/** No `Tensor` has such a dtype, so it is refused by name. `fft` and `complex` make a `ComplexTensor`. */
export const complex64 = "complex64", complex128 = "complex128", cfloat = complex64, cdouble = complex128;

export const pi = Math.PI, e = Math.E, inf = Infinity, nan = NaN, newaxis = null;
