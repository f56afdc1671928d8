#pragma once

#include "math/philox.h"

// Samplers that need an unknown amount of randomness.
namespace anygpu::math {

// Gives the bits of try number n.
using RandomSource = std::function<RandomBits(Value n)>;

// In (0, 1), so that its logarithm is neither zero nor infinite.
Value open_uniform(const RandomBits& bits, Type type, int draw = 0);

Value sample_gamma(const RandomSource& source, Value shape);
// The logarithm of such a sample, which does not underflow for a small shape.
Value sample_log_gamma(const RandomSource& source, Value shape);
Value sample_poisson(const RandomSource& source, Value rate);
Value sample_binomial(const RandomSource& source, Value count, Value chance);

}  // namespace anygpu::math
