#pragma once

#include "math/bits.h"

// The complex halves of the functions in this folder, which call them when given a complex value.
namespace anygpu::math {

inline Value conj(Value z) { return is_complex(z.type()) ? complex(real(z), -imag(z)) : z; }
inline Value times_i(Value z) { return complex(-imag(z), real(z)); }
inline Value over_i(Value z) { return complex(imag(z), -real(z)); }
Value angle(Value z);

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
