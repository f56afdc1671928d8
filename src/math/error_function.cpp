#include "math/error_function.h"

#include "math/arithmetic.h"
#include "math/exponential.h"
#include "math/polynomials.h"

namespace anygpu::math {
namespace {

Value bounded_magnitude(Value x) { return min(abs(x), 27.5); }

// erfc(x) * exp(x^2) * (1 + 2 x) - 1, which is small and smooth for all x >= 0.
Value erfc_shape(Value x) { return evaluate(kErfc, divide(x - 3, x + 3)); }

}  // namespace

Value erf(Value x) {
  // The complement needs no extended precision here, since it is under a sixth of the result.
  const Value size = bounded_magnitude(x), gauss = exp(-(size * size));
  const Value outer = copysign(1 - fma(gauss, erfc_shape(size), gauss) / fma(2, size, 1), x);
  const Value slope = evaluate(kErf, x * x);
  const auto of_subnormal = [&] {
    const auto [mantissa, exponent] = decompose(x);
    return copysign(scale(fma(mantissa, slope, mantissa), exponent), x);
  };
  return choose(magnitude_below(x, 1 - Format(x).bias) && !is_zero(x), of_subnormal,
                [&] { return select(magnitude_below(x, 0) || is_nan(x), fma(x, slope, x), outer); });
}

Value erfc(Value x) {
  const Value size = bounded_magnitude(x), gauss = exp_extended(exact_product(-size, size));
  const Value tail = divide(fma(gauss, erfc_shape(size), gauss), fma(2, size, 1));
  return select(is_nan(x), x, select(sign_bit(x), 2 - tail, tail));
}

Value erfinv(Value x) {
  const Value w = -log((1 - x) * (1 + x)), root = sqrt(w);
  Value ratio = select(w < 6.25, evaluate(kErfinvCentre, w - 3), evaluate(kErfinvTail, root - 3.25));
  if (Format(x).wide) ratio = select(w < 16, ratio, evaluate(kErfinvFarTail, root - 5));
  return select(magnitude_below(x, 0), x * ratio,
                select(equal(abs(x), 1), copysign(infinity_like(x), x), nan_like(x)));
}

}  // namespace anygpu::math
