#pragma once

#include "ops/array.h"

// Rounding floats to the values that a quantized tensor could hold, for quantization-aware training.
namespace anygpu::ops {

// Level q stands for (q - zero_point) * scale. Both arrays are broadcast, and may be numbers.
struct Levels {
  Array scale, zero_point;
  int64_t lowest, highest;
};

// `inside` says where nothing was clamped. Unless `enabled`, which is broadcast too, the input is copied.
void fake_quantize(const Output& out, const Output& inside, const Array& input, const Levels& levels,
                   const Array& enabled = {});
// Each element's share of the three gradients. `factor` multiplies the last two.
void fake_quantize_backward(const Output& of_input, const Output& of_scale, const Output& of_zero_point,
                            const Array& grad, const Array& input, const Levels& levels, double factor);

// Where `enabled`, moves a running extreme towards `now`. An infinite one has seen nothing yet.
void observe(const Output& running, const Array& now, double share, const Array& enabled);
// Where `enabled`, spreads the levels from `lowest` to `highest` over a range, as the CPU's observer does.
struct ObservedRange {
  Array least, most;
  bool is_symmetric;
};
void choose_levels(const Output& scale, const Output& zero_point, const ObservedRange& range, int64_t lowest,
                   int64_t highest, const Array& enabled);

}  // namespace anygpu::ops
