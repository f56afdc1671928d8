#pragma once

#include <array>

#include "math/bits.h"

namespace anygpu::math {

// 128 random bits from the Philox-4x32-10 generator of Salmon, Moraes, Dror and Shaw.
using RandomBits = std::array<Value, 4>;
RandomBits philox(RandomBits counter, Value key_low, Value key_high);

// In [0, 1), with `digits` random binary digits. Draw 0 and draw 1 are independent.
Value uniform(const RandomBits& bits, Type type, int digits, int draw = 0);
Value uniform(const RandomBits& bits, Type type);
Value standard_normal(const RandomBits& bits, Type type);

}  // namespace anygpu::math
