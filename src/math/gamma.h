#pragma once

#include "math/bits.h"

namespace anygpu::math {

Value lgamma(Value x);
Value digamma(Value x);
Value trigamma(Value x);
// Hurwitz's: the sum of (q + k)^-x over k >= 0.
Value zeta(Value x, Value q);
// The regularised incomplete gamma functions, lower and upper.
Value igamma(Value a, Value x);
Value igammac(Value a, Value x);
// log(x^a exp(-x) / gamma(a)), without the cancellation of its large terms.
Value log_gamma_density(Value a, Value x);

}  // namespace anygpu::math
