#pragma once

#include "math/bits.h"

namespace anygpu::math {

// Rounded to the nearest float.
Value divide(Value a, Value b);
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

}  // namespace anygpu::math
