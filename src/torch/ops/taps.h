#pragma once

#include "torch/operands.h"

// Pooling, interpolation and padding all act on each of the last axes apart: an output place along an axis
// takes a few weighted input places. The host lists those taps, by the CPU's own formulas, and one kernel
// follows the lists. A gradient follows the transposed lists, so it needs no atomics.
namespace anygpu::backend {

struct Tap {
  int64_t from;
  double weight = 1;
};

// The taps of each output place along one axis.
using Taps = std::vector<c10::SmallVector<Tap, 4>>;
// Appends the taps of place `to` along trailing axis `axis`, which has `from_size` inputs and `to_size`
// outputs.
using TapRule = std::function<void(c10::SmallVector<Tap, 4>& taps, size_t axis, int64_t to, int64_t from_size,
                                   int64_t to_size)>;

class Resampling {
 public:
  Resampling(const Tensor& input, const Tensor& output, size_t axes, const TapRule& rule);

  void apply(const Tensor& output, const Tensor& input) const;
  void apply_transposed(const Tensor& input_grad, const Tensor& output_grad) const;
  // The last NaN, or else the first of the largest. An index counts through the trailing axes.
  void maximum(const Tensor& output, const Tensor& indices, const Tensor& input) const;
  void maximum_backward(const Tensor& input_grad, const Tensor& output_grad, const Tensor& indices) const;

 private:
  std::vector<Taps> transposed(const Tensor& input) const;

  std::vector<Taps> axes_;
};

}  // namespace anygpu::backend
