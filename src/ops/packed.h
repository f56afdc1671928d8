#pragma once

#include "ops/array.h"

// Products with quantized weights, which are decoded as they are read.
namespace anygpu::ops {

// A matrix of `rows` outputs and `depth` inputs, several of whose weights share a word.
struct PackedMatrix {
  enum class Format : uint8_t { Elements, Bytes, Codes, Int4Tiles };

  // Of int8 or float8, in any layout.
  static PackedMatrix of_bytes(const Array& matrix);
  // bitsandbytes' format: code[nibble] * scales[place / group], with the high nibble first. The bytes are
  // contiguous and start at a word, and `depth` is a multiple of 8.
  static PackedMatrix of_codes(const Array& bytes, int64_t rows, int64_t depth, const Array& code,
                               const Array& scales, int64_t group);
  // CUDA's format, so that its checkpoints load: (nibble - 8) * scale + zero, with a contiguous pair of those
  // at (input / group, output). See `pack_int4`.
  static PackedMatrix of_int4_tiles(const Array& tiles, const Array& pairs, int64_t group);

  Format format;
  int64_t rows, depth;
  Array words;         // over two axes of rows, and three of the depth
  Dims depth_strides;  // from those axes to the input that a word's first weight takes
  DType element = DType::U8;
  Array code, scales;
  int64_t group = 1;  // a power of two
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
