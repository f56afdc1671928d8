#pragma once

#include "math/special.h"

namespace anygpu::math {

// 128 random bits from the Philox-4x32-10 generator of Salmon, Moraes, Dror and Shaw.
using RandomBits = std::array<Value, 4>;
RandomBits philox(RandomBits counter, Value key_low, Value key_high);
// 32 bits from their Philox-2x32-7, for a kernel that needs one word at each place.
Value philox_word(Value first, Value second, Value key);

// In [0, 1), with `digits` random binary digits. Draw 0 and draw 1 are independent.
Value uniform(const RandomBits& bits, Type type, int digits, int draw = 0);
Value uniform(const RandomBits& bits, Type type);
// Four independent float32, or two float64.
Values standard_normals(const RandomBits& bits, Type type);

// For samplers that need an unknown amount of randomness. It gives the bits of try number n.
using RandomSource = std::function<RandomBits(Value n)>;

// In (0, 1), so that its logarithm is neither zero nor infinite.
Value open_uniform(const RandomBits& bits, Type type, int draw = 0);

Value sample_gamma(const RandomSource& source, Value shape);
// The logarithm of such a sample, which does not underflow for a small shape.
Value sample_log_gamma(const RandomSource& source, Value shape);
Value sample_poisson(const RandomSource& source, Value rate);
Value sample_binomial(const RandomSource& source, Value count, Value chance);

// How a sample moves with its distribution's parameter while its quantile stays: -(dCDF/dshape) / PDF, by the
// approximations of Jankowiak and Obermeyer (2018), with PyTorch's regions and fitted coefficients.
Value gamma_sample_slope(Value shape, Value x);
// For a sample of Beta(shape, total - shape), divided by 1 - x.
Value beta_sample_slope(Value x, Value shape, Value total);

}  // namespace anygpu::math
