#include "math/extended.h"

#include "lang/trace.h"
#include "math/polynomials.h"

namespace anygpu::math {
namespace {

// Two halves whose products with each other are exact.
Extended split(Value x) {
  const Type bits = unsigned_type(x.type());
  const int dropped = is_wide(x.type()) ? 27 : 12;
  const Value upper = bitcast((bitcast(x, bits) + (1U << (dropped - 1))) >> dropped << dropped, x.type());
  return {upper, x - upper};
}

}  // namespace

Extended extended_constant(Type type, double high, double low) {
  const double kept = type == Type::F32 ? static_cast<float>(high) : high;
  return {constant(type, kept), constant(type, (high - kept) + low)};
}

Extended exact_sum(Value a, Value b) {
  const Value sum = a + b;
  return {sum, (a - sum) + b};
}

Value product_minus(Value a, Value b, Value near) {
  if (target().has(kFma)) return fma(a, b, near * -1);
  const auto [a1, a0] = split(a);
  const auto [b1, b0] = split(b);
  return (a1 * b1 - near) + a1 * b0 + a0 * b1 + a0 * b0;
}

// A GPU negates a factor for free, and a change of the sign bit takes an instruction.
Value minus_product(Value near, Value a, Value b) { return product_minus(a, b, near) * -1; }

Extended exact_product(Value a, Value b) {
  const Value product = a * b;
  return {product, product_minus(a, b, product)};
}

Extended multiply(const Extended& a, const Extended& b) {
  const Extended product = exact_product(a.high, b.high);
  return {product.high, fma(a.high, b.low, fma(a.low, b.high, product.low))};
}

Value evaluate(const Polynomial& polynomial, Value x) {
  const std::vector<double>& coefficients = is_wide(x.type()) ? polynomial.float64 : polynomial.float32;
  Value sum = like(x, coefficients[0]);
  for (size_t i = 1; i < coefficients.size(); ++i) sum = fma(sum, x, coefficients[i]);
  return sum;
}

}  // namespace anygpu::math
