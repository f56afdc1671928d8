#include "math/rough.h"

#include "math/polynomials.h"

namespace anygpu::math::rough {
namespace {

using std::numbers::log2e;

// Within the range where every GPU's is defined.
Value bounded_exp2(Value x) { return native_exp2(max(min(x, 125), -125)); }

// For factors that are not negative.
Value gradual_product(Value a, Value b) {
  const Value product = a * b;
  return select(magnitude_below(product, -126), subnormal_of(product_in_units(a, b)), product);
}

}  // namespace

// The square reaches the ends of the range.
Value exp(Value x) {
  const Value root = bounded_exp2(x * (log2e / 2));
  return select(is_nan(x), x, root * root);
}

Value sigmoid(Value x) {
  const Value root = bounded_exp2(abs(x) * (-log2e / 2)), small = root * root;
  return select(is_nan(x), x, select(sign_bit(x), small, 1) / (1 + small));
}

Value exp_times(Value x, Value factor) {
  const Value root = bounded_exp2(x * (log2e / 2));
  return select(is_nan(x), x, gradual_product(root, root * factor));
}

// The CPU's 1 / (1 + exp(-x)) is zero once that exponential overflows.
Value gradual_sigmoid(Value x) {
  const Value root = bounded_exp2(abs(x) * (-log2e / 2)), vanishes = x < -128 * std::numbers::ln2;
  return select(sign_bit(x) && !magnitude_below(x, 6) && !is_nan(x),
                select(vanishes, 0, gradual_product(root, root)), sigmoid(x));
}

Value tanh(Value x) {
  const Value magnitude = 1 - 2 / (bounded_exp2(abs(x) * (2 * log2e)) + 1);
  return select(magnitude_below(x, -7) || is_nan(x), x, copysign(magnitude, x));
}

Normal normal(Value x) {
  const Value size = min(abs(x), 15), root = native_exp2(size * size * (-log2e / 4)), gauss = root * root;
  const Value u = 1 / fma(size, 0.25, 1), tail = gauss * (u * evaluate(kNormalTail, u));
  return {select(sign_bit(x), tail, 1 - tail), gauss * (std::numbers::inv_sqrtpi / std::numbers::sqrt2)};
}

}  // namespace anygpu::math::rough
