#pragma once

#include "math/bits.h"

// Float64 sums of float32 terms, in integer arithmetic, for GPUs without float64. A number is the order_key
// of its float64, so numbers compare as integers and zero is 0.
namespace anygpu::math::soft_double {

Value from_float(Value x);
Value to_float(Value number);
Value add(Value a, Value b);
Value is_finite(Value number);

}  // namespace anygpu::math::soft_double
