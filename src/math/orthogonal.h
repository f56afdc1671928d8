#pragma once

#include "math/bits.h"

// Orthogonal polynomials. The degree is a float that is cut to a whole number; a negative one gives zero.
namespace anygpu::math {

enum class Chebyshev : uint8_t { T, U, V, W };

// The shifted forms are over [0, 1].
Value chebyshev(Chebyshev kind, bool shifted, Value x, Value degree);
Value hermite(bool physicists, Value x, Value degree);
Value laguerre(Value x, Value degree);
Value legendre(Value x, Value degree);

}  // namespace anygpu::math
