#pragma once

#include "math/elementary.h"

// Functions of float32 for results that are rounded to 16 bits, where they are within 1 ulp. They rest on the
// GPU's own exponential and division, do not branch, and may flush a result that float32 holds as a
// subnormal.
namespace anygpu::math::rough {

Value exp(Value x);
Value sigmoid(Value x);
Value tanh(Value x);

// These keep such results, which bfloat16 holds too, for a few more instructions.
Value exp_times(Value x, Value factor);
inline Value gradual_exp(Value x) { return exp_times(x, like(x, 1)); }
Value gradual_sigmoid(Value x);

// Of the standard normal distribution. They are junk for NaN.
struct Normal {
  Value cdf, density;
};
Normal normal(Value x);

}  // namespace anygpu::math::rough
