#pragma once

#include "math/bits.h"

namespace anygpu::math {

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

}  // namespace anygpu::math
