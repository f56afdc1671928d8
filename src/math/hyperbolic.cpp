
#include "math/elementary.h"

namespace anygpu::math {
namespace {

Value odd(Value x, Value of_magnitude) {
  return select(magnitude_below(x, -30) || is_nan(x), x, copysign(of_magnitude, x));
}

// asinh and acosh are log(2 x) where x^2 would swallow the 1, and log1p of `excess` below that.
Value inverse_of(Value x, Value excess) {
  const Value moderate = magnitude_below(x, 30);
  return log1p(select(moderate, excess, x - 1)) + select(moderate, like(x, 0), std::numbers::ln2);
}

}  // namespace

Value sinh(Value x) {
  if (is_complex(x.type())) return complex_sinh(x);
  const Value grown = expm1(abs(x));
  return odd(x,
             select(magnitude_below(x, 5), (grown + divide(grown, grown + 1)) * 0.5, scaled_exp(abs(x), -1)));
}

Value cosh(Value x) {
  if (is_complex(x.type())) return complex_cosh(x);
  const Value half = scaled_exp(abs(x), -1);
  return half + divide(0.25, half);
}

Value tanh(Value x) {
  if (is_complex(x.type())) return complex_tanh(x);
  const Value grown = expm1_moderate(2 * min(abs(x), 13 + (Format(x).wide ? 7 : 0)));
  return odd(x, divide_moderate(grown, grown + 2));
}

Value asinh(Value x) {
  if (is_complex(x.type())) return complex_asinh(x);
  const Value size = abs(x), square = x * x;
  return odd(x, inverse_of(size, size + divide(square, 1 + sqrt(1 + square))));
}

Value acosh(Value x) {
  if (is_complex(x.type())) return complex_acosh(x);
  const Value above = x - 1;
  return select(less(x, 1), nan_like(x), inverse_of(x, above + sqrt(fma(above, above, 2 * above))));
}

Value atanh(Value x) {
  if (is_complex(x.type())) return complex_atanh(x);
  const Value size = abs(x);
  return select(less(1, size), nan_like(x), odd(x, 0.5 * log1p(divide(2 * size, 1 - size))));
}

}  // namespace anygpu::math
