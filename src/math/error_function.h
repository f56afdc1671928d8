#pragma once

#include "math/bits.h"

namespace anygpu::math {

Value erf(Value x);
Value erfc(Value x);
Value erfinv(Value x);

}  // namespace anygpu::math
