#pragma once

#include "kernels/contract/contract.h"
#include "ops/array.h"

// Quantized weights, which are decoded as they are read.
namespace anygpu::ops {

// A matrix of `rows` outputs and `depth` inputs as a file or a library stores it.
struct PackedParts {
  std::string_view format;
  std::vector<Array> arrays;  // those that are optional may be absent, or left off the end
  int64_t rows, depth;
  Dims group;   // the rows and the inputs that share a scale, where the format leaves that open
  DType dtype;  // of what it is multiplied by
};

// It borrows its parts' memory.
struct PackedMatrix {
  // Throws unless the parts have the format's dtypes and sizes.
  static PackedMatrix of(const PackedParts& parts);

  int64_t rows, depth;
  Decoder decoder;
  std::vector<Array> copies;
  Dims strides = {depth, 1};  // of the decoder's index
};

std::vector<std::string> packed_formats();

// These broadcast to the product, and may be absent.
struct Epilogue {
  Array row_scales, column_scales, bias;
};

struct PackedProduct {
  Epilogue epilogue;
  // If given, the weight's rows are those of several experts, and each takes the input's rows up to its
  // element of this int32 vector. Rows after the last are left as they are.
  Array ends;
  // input @ weight, as for the input's gradient.
  bool sums_rows = false;
};

// input @ weight.T. Weights may be rounded to the input's dtype.
void packed_linear(const Output& out, const Array& input, const PackedMatrix& weight,
                   const PackedProduct& options = {});

// The weight's rows at the integers in `chosen`, or all if that is absent.
void unpack(const Output& out, const PackedMatrix& weight, const Array& chosen);

// From (rows, depth / 2) bytes with the high nibble first, to the tiles of the format INT4.
void pack_int4(const Output& tiles, const Array& bytes);

// out[i] = code[number i of the bytes] * scales[i / group] + offset. A code of 16 takes nibbles, the high
// first.
void decode_blocks(const Output& out, const Array& bytes, const Array& code, const Array& scales,
                   int64_t group, const Array& offset);

}  // namespace anygpu::ops
