#pragma once

#include "kernels/contract/contract.h"
#include "ops/array.h"

// Products with quantized weights, which are decoded as they are read.
namespace anygpu::ops {

// A matrix of `rows` outputs and `depth` inputs in some format. It borrows its arrays' memory.
struct PackedMatrix {
  // Of int8 or float8, in any layout.
  static PackedMatrix of_bytes(const Array& matrix);
  // bitsandbytes' format: code[nibble] * scales[place / group], with the high nibble first. The arrays are
  // contiguous, and `group` is a power of two.
  static PackedMatrix of_codes(const Array& bytes, int64_t rows, int64_t depth, const Array& code,
                               const Array& scales, int64_t group);
  // CUDA's format, so that its checkpoints load: (nibble - 8) * scale + zero, with a pair of those at
  // (input / group, output). See `pack_int4`. The arrays are contiguous, and the inputs have `dtype`.
  static PackedMatrix of_int4_tiles(const Array& tiles, const Array& pairs, int64_t group, DType dtype);

  int64_t rows, depth;
  Decoder decoder;
  Dims strides = {depth, 1};  // of the decoder's index
};

// These broadcast to the product, and may be absent.
struct Epilogue {
  Array row_scales, column_scales, bias;
};

// input @ weight.T. Codes are rounded to the input's dtype, and int4 weights may be.
void packed_linear(const Output& out, const Array& input, const PackedMatrix& weight,
                   const Epilogue& epilogue = {});

// From (rows, depth / 2) bytes with the high nibble first, to (rows / 8, depth / (32 * n), 32, n) words.
void pack_int4(const Output& tiles, const Array& bytes);

// out[i] = code[number i of the bytes] * scales[i / group] + offset. A code of 16 takes nibbles, the high
// first.
void decode_blocks(const Output& out, const Array& bytes, const Array& code, const Array& scales,
                   int64_t group, const Array& offset);

}  // namespace anygpu::ops
