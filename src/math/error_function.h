#pragma once

#include "math/bits.h"

namespace anygpu::math {

Value erf(Value x);
Value erfc(Value x);
Value erfinv(Value x);
// exp(x^2) erfc(x)
Value erfcx(Value x);
// The logarithm of the normal distribution function, and that function's inverse.
Value log_ndtr(Value x);
Value ndtri(Value p);

}  // namespace anygpu::math
