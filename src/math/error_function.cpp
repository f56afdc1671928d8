#include "math/special.h"

#include "math/polynomials.h"

namespace anygpu::math {
namespace {

Value bounded_magnitude(Value x) { return min(abs(x), 27.5); }

// erfc(x) * exp(x^2) * (1 + 2 x) - 1, which is small and smooth for all x >= 0.
Value erfc_shape(Value x) { return evaluate(kErfc, divide(x - 3, x + 3)); }

// For x >= 0. Beyond the fit, the asymptotic series.
Value erfcx_right(Value x) {
  const Value inverse = reciprocal(x), step = -0.5 * inverse * inverse;
  Value series = like(x, 1);
  for (int odd = 13; odd > 0; odd -= 2) series = fma(series * step, odd, 1);
  return select(x < 27.5, divide(1 + erfc_shape(x), fma(2, x, 1)),
                series * inverse * std::numbers::inv_sqrtpi);
}

// erfinv(x) / x, from w = -log(1 - x^2).
Value erfinv_ratio(Value w) {
  const Value root = sqrt(w);
  const Value ratio = select(w < 6.25, evaluate(kErfinvCentre, w - 3), evaluate(kErfinvTail, root - 3.25));
  return Format(w).wide ? select(w < 16, ratio, evaluate(kErfinvFarTail, root - 5)) : ratio;
}

}  // namespace

Value erf(Value x) {
  // The complement needs no extended precision here, since it is under a sixth of the result.
  const Value size = bounded_magnitude(x), gauss = exp(-(size * size));
  const Value outer = copysign(1 - fma(gauss, erfc_shape(size), gauss) / fma(2, size, 1), x);
  const Value slope = evaluate(kErf, x * x);
  // An fma that rounds twice would flush the product.
  const auto of_tiny = [&] {
    const auto [mantissa, exponent] = decompose(x);
    return copysign(scale(fma(mantissa, slope, mantissa), exponent), x);
  };
  return choose(magnitude_below(x, 5 - Format(x).bias) && !is_zero(x), of_tiny,
                [&] { return select(magnitude_below(x, 0) || is_nan(x), fma(x, slope, x), outer); });
}

Value erfc(Value x) {
  const Value size = bounded_magnitude(x), gauss = exp_extended(exact_product(-size, size));
  // The quotient (1 + shape) / (1 + 2 x) is corrected for the rounding of both sums.
  const Value shape = erfc_shape(size), inverse = reciprocal(fma(2, size, 1)),
              ratio = fma(shape, inverse, inverse);
  const Value residue = fma(fma(ratio, -size, 0.5), 2, shape - ratio);
  const Value tail = fma(gauss, ratio, gauss * (residue * inverse));
  const Value near_zero = (1 - x) - x * evaluate(kErf, x * x);
  return select(magnitude_below(x, -1) || is_nan(x), near_zero, select(sign_bit(x), 2 - tail, tail));
}

Value erfinv(Value x) {
  return select(magnitude_below(x, 0), x * erfinv_ratio(-log((1 - x) * (1 + x))),
                select(equal(abs(x), 1), copysign(infinity_like(x), x), nan_like(x)));
}

Value erfcx(Value x) {
  const Value size = bounded_magnitude(x), right = erfcx_right(abs(x));
  return select(less(x, 0), 2 * exp_extended(exact_product(size, size)) - right, right);
}

Value log_ndtr(Value x) {
  const Value t = x * (std::numbers::sqrt2 / 2);
  return choose(
      less(x, -1), [&] { return log(0.5 * erfcx_right(-t)) - t * t; }, [&] { return log1p(-0.5 * erfc(t)); });
}

// Where 2 p - 1 is too near 1 for erfinv's fits, Newton's method solves log(erfc(t)) = log(2 p).
Value ndtri(Value p) {
  const Value w = -log(4 * p * (1 - p)), x = 2 * p - 1;
  const auto far = [&] {
    const Value goal = log(minimum(p, 1 - p)) + std::numbers::ln2;
    Variable t(sqrt(w) - 0.2);
    loop(u32(4), [&](Value) {
      const Value scaled = erfcx_right(t);
      t = t + (log(scaled) - t * t - goal) * scaled * (0.5 / std::numbers::inv_sqrtpi);
    });
    return copysign(t, x);
  };
  const Value root = choose(w < 16, [&] { return x * erfinv_ratio(w); }, far) * std::numbers::sqrt2;
  return select(is_zero(p) || equal(p, 1), copysign(infinity_like(p), x), root);
}

}  // namespace anygpu::math
