#pragma once

#include "math/elementary.h"

namespace anygpu::math {

Value erf(Value x);
Value erfc(Value x);
Value erfinv(Value x);
// exp(x^2) erfc(x)
Value erfcx(Value x);
// The logarithm of the normal distribution function, and that function's inverse.
Value log_ndtr(Value x);
Value ndtri(Value p);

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

// Bessel functions of order 0 and 1, and Airy's.
Value bessel_j(int order, Value x);
Value bessel_y(int order, Value x);
// With `scaled`, times exp(-|x|).
Value bessel_i(int order, Value x, bool scaled);
// With `scaled`, times exp(x).
Value bessel_k(int order, Value x, bool scaled);
Value airy_ai(Value x);

// Orthogonal polynomials. The degree is a float that is cut to a whole number; a negative one gives zero.
enum class Chebyshev : uint8_t { T, U, V, W };

// The shifted forms are over [0, 1].
Value chebyshev(Chebyshev kind, bool shifted, Value x, Value degree);
Value hermite(bool physicists, Value x, Value degree);
Value laguerre(Value x, Value degree);
Value legendre(Value x, Value degree);

}  // namespace anygpu::math
