#pragma once

#include "math/bits.h"

// Bessel functions of order 0 and 1, and Airy's.
namespace anygpu::math {

Value bessel_j(int order, Value x);
Value bessel_y(int order, Value x);
// With `scaled`, times exp(-|x|).
Value bessel_i(int order, Value x, bool scaled);
// With `scaled`, times exp(x).
Value bessel_k(int order, Value x, bool scaled);
Value airy_ai(Value x);

}  // namespace anygpu::math
