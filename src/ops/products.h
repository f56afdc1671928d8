#pragma once

#include "ops/array.h"

// Matrix products, convolution, attention, distances and Fourier transforms. No input shares memory with an
// output, but for an addend, which may be the output itself.
namespace anygpu::ops {

// alpha * product + beta * addend. Without an addend, alpha may be absent too.
struct Scaling {
  std::optional<Operand> alpha;
  Array addend;
  Operand beta;
};

// For matrices, batches of them, or a matrix and a vector.
void matmul(const Output& out, const Array& left, const Array& right, const Scaling& scaling = {});
// A product for each group. A factor of two axes is cut along one at the int32 `ends`: along its free axis if
// the other factor has a matrix for each group, and else along the depth.
void grouped_matmul(const Output& out, const Array& left, const Array& right, const Array& ends);
// CSR, but a row's columns may be in any order, and repeat. Those and the values are contiguous.
struct CompressedRows {
  Array offsets, columns, values;
};
// `out` is contiguous, and `right` has at least one row.
void sparse_matmul(const Output& out, const CompressedRows& left, const Array& right);
void cross(const Output& out, const Array& first, const Array& second, int64_t axis);

struct Convolution {
  Dims stride, padding, dilation;
  int64_t groups = 1;
  bool transposed = false;
};

void convolve(const Output& out, const Array& input, const Array& weight, const Array& bias,
              const Convolution& convolution);
// Either output may be absent.
void convolve_backward(const Output& of_input, const Output& of_weight, const Array& grad, const Array& input,
                       const Array& weight, const Convolution& convolution);

struct AttentionOptions {
  float scale, dropout;
  bool causal;  // query i sees keys 0 to i
  uint64_t seed = 0, offset = 0;
  std::optional<View> generator;  // a seed and an offset in memory, as uint64, which are added to those
};

// Over (batch, head, position, feature), for what kernels::can_attend allows. The bias may be absent.
struct DotProductAttention : AttentionOptions {
  Array query, key, value, bias;
};

// Outputs have adjacent features, and `log_sums` is contiguous.
void attention(const Output& out, const Output& log_sums, const DotProductAttention& inputs);
void attention_backward(const Output& of_query, const Output& of_key, const Output& of_value,
                        const Array& grad, const Array& out, const Array& log_sums,
                        const DotProductAttention& inputs);
// What dropout multiplies each probability by.
void attention_dropout(const Output& factors, const DotProductAttention& inputs);

// Between each row of `first` and each of `second`, and the gradient of `first`.
void distances(const Output& out, const Array& first, const Array& second, double order);
void distances_backward(const Output& out, const Array& grad, const Array& first, const Array& second,
                        double order, const Array& distance);
// Between all pairs of rows, listed as the upper triangle of their square.
void pair_distances(const Output& out, const Array& rows, double order);
void pair_distances_backward(const Output& out, const Array& grad, const Array& rows, double order,
                             const Array& distance);

// Fourier transforms of any length. 16-bit floats are transformed in 32 bits.

// Transforms along each of `axes` in turn, and keeps as many frequencies as `out` has.
void fft(const Output& out, const Array& input, const Dims& axes, bool forward, double scale);
// The real signal whose spectrum along `axis` starts with `half`.
void inverse_real_fft(const Output& out, const Array& half, int64_t axis, double scale);

}  // namespace anygpu::ops
