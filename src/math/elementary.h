#pragma once

#include "math/extended.h"

// Rounding, division, roots, powers, logarithms and the circular and hyperbolic functions.
namespace anygpu::math {

// Rounded to the nearest float.
Value divide(Value a, Value b);
// For real floats so far from overflow and underflow that their products and those products' errors are
// exact.
Value divide_moderate(Value a, Value b);
Value sqrt(Value x);
inline Value reciprocal(Value x) { return divide(like(x, 1), x); }
Value rsqrt(Value x);
Value hypot(Value a, Value b);

Value floor(Value x);
Value ceil(Value x);
Value trunc(Value x);
Value round(Value x);
Value sign(Value x);

// An integer divisor must not be zero. fmod has the sign of `a`, remainder that of `b`.
Value fmod(Value a, Value b);
Value remainder(Value a, Value b);
Value floor_divide(Value a, Value b);
Value trunc_divide(Value a, Value b);

// Counts outside the type's width shift everything out.
Value shift_left(Value x, Value count);
Value shift_right(Value x, Value count);
// Euclid's algorithm, which gives a negative result only for a negative operand.
Value gcd(Value a, Value b);

Value exp(Value x);
Value exp2(Value x);
Value expm1(Value x);
Value expm1_moderate(Value x);  // for a real magnitude from 2^-60 to 64
// exp(x) * 2^exponent, which overflows only if the result does.
Value scaled_exp(Value x, int exponent);
// exp(x) * factor, which may be subnormal, for a factor from 2^-32 to 1.
Value exp_times(Value x, Value factor);
// Rounded almost to the nearest float, so that results which a float can hold are exact.
Value exp_extended(const Extended& x);

Value log(Value x);
Value log2(Value x);
Value log10(Value x);
Value log1p(Value x);
Value xlogy(Value x, Value y);
Value logaddexp(Value a, Value b);

Value pow(Value base, Value exponent);
Value sigmoid(Value x);

struct SinCos {
  Value sin, cos;
};

SinCos sincos(Value x);
Value sin(Value x);
Value cos(Value x);
Value tan(Value x);
Value asin(Value x);
Value acos(Value x);
Value atan(Value x);
Value atan2(Value y, Value x);

Value sinh(Value x);
Value cosh(Value x);
Value tanh(Value x);
Value asinh(Value x);
Value acosh(Value x);
Value atanh(Value x);

// The same bits as the full functions, in less code: from 2^-40 to 2^40, for any positive finite number, and
// from 0 to 256.
Value sqrt_moderate(Value x);
Value log_of_regular(Value x);
SinCos sincos_of_small(Value x);

inline Value conj(Value z) { return is_complex(z.type()) ? complex(real(z), -imag(z)) : z; }
inline Value times_i(Value z) { return complex(-imag(z), real(z)); }
inline Value over_i(Value z) { return complex(imag(z), -real(z)); }
Value angle(Value z);

// The functions above call these when they are given a complex value.
Value complex_divide(Value a, Value b);
Value complex_sqrt(Value z);
Value complex_exp(Value z);
Value complex_expm1(Value z);
Value complex_log(Value z);
Value complex_log1p(Value z);
Value complex_pow(Value base, Value exponent);
Value complex_sinh(Value z);
Value complex_cosh(Value z);
Value complex_tanh(Value z);
Value complex_asinh(Value z);
Value complex_acos(Value z);
Value complex_acosh(Value z);
Value complex_atanh(Value z);

}  // namespace anygpu::math
