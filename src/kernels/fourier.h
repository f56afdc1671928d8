#pragma once

#include "kernels/operand.h"

namespace anygpu::kernels {

// A Fourier transform of `points` complex numbers along `axis`, which a group does in shared memory. `shape`
// has a one there. The input is cast to the dtype of `roots`, and the results to the output's.
struct Fourier {
  // A real signal of twice the points goes through as pairs. Its spectrum has one frequency more.
  enum class Kind : uint8_t { Complex, FromReal, ToReal };

  Kind kind;
  Dims shape;
  size_t axis;
  int64_t points, written;  // the second is the length of the output
  View input, output;
  View roots;  // exp(-2 pi i n / period) for each n, where the period is the signal's length
  bool forward;
  Operand scale;
};

// The most points that fit. Where neighbours in memory lie across the lines, a group takes several.
int64_t most_points(const Target& target, DType dtype, bool across);
// A pass for each, or none if a prime factor is too large.
std::vector<uint32_t> radices(int64_t points);
void transform(Launcher& launcher, const Fourier& fourier);

}  // namespace anygpu::kernels
