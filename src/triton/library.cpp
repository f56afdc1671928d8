#include "math/special.h"
#include "triton/arithmetic.h"

namespace anygpu::triton {
namespace {

using namespace math;

Formula of(Value (*function)(Value)) {
  return [=](const Values& x) { return function(x.at(0)); };
}

Formula of(Value (*function)(Value, Value)) {
  return [=](const Values& x) { return function(x.at(0), x.at(1)); };
}

Value round_half_away(Value x) {
  const Value whole = math::trunc(x);
  return select(less_equal(like(x, 0.5), math::abs(x - whole)), whole + math::copysign(like(x, 1), x), whole);
}

Value count_ones(Value x) {
  if (is_long(x.type())) return count_ones(low(x)) + count_ones(high(x));
  Value sums = bitcast(x, Type::U32);
  sums = sums - (sums >> 1 & 0x55555555);
  sums = (sums & 0x33333333) + (sums >> 2 & 0x33333333);
  return ((sums + (sums >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
}

Value count_leading_zeros(Value x) {
  for (uint32_t shift = 1; shift < 8 * size_of(x.type()); shift *= 2) x = x | x >> shift;
  return count_ones(~x);
}

Value first_set_bit(Value x) { return select(x == 0, 0, count_ones(x ^ (x - 1))); }

Value integer_power(Value base, Value exponent) { return math::pow(base, cast(exponent, base.type())); }

Value normal_cdf(Value x) { return math::erfc(x * (-1 / std::numbers::sqrt2)) * 0.5; }

}  // namespace

Formula library_function(std::string_view name) {
  static const Formula kFma = [](const Values& x) { return lang::fma(x.at(0), x.at(1), x.at(2)); };
  // clang-format off
  static const std::map<std::string_view, Formula> kFunctions = {
      {"abs", of(math::abs)}, {"fabs", of(math::abs)}, {"llabs", of(math::abs)}, {"copysign", of(math::copysign)},
      {"floor", of(math::floor)}, {"ceil", of(math::ceil)}, {"trunc", of(math::trunc)},
      {"rint", of(math::round)}, {"nearbyint", of(math::round)}, {"round", of(round_half_away)},
      {"llrint", of([](Value x) { return cast(math::round(x), Type::I64); })},
      {"llround", of([](Value x) { return cast(round_half_away(x), Type::I64); })},
      {"float2int_rn", of([](Value x) { return cast(math::round(x), Type::I32); })},
      {"fmod", of(math::fmod)}, {"nextafter", of(next_after)}, {"hypot", of(math::hypot)},
      {"fmax", of(max_number)}, {"fmin", of(min_number)},
      {"saturate", of([](Value x) { return min_number(max_number(x, like(x, 0)), like(x, 1)); })},
      {"fma", kFma}, {"fmaf_rn", kFma}, {"fma_rn", kFma},
      {"fadd_rn", of(operator+)}, {"dadd_rn", of(operator+)}, {"fmul_rn", of(operator*)}, {"dmul_rn", of(operator*)},
      {"fsub_rn", of([](Value a, Value b) { return a - b; })}, {"dsub_rn", of([](Value a, Value b) { return a - b; })},
      {"fdiv_rn", of(divide)}, {"ddiv_rn", of(divide)}, {"fast_fdivide", of(quick_divide)},
      {"frcp_rn", of(reciprocal)}, {"drcp_rn", of(reciprocal)},
      {"sqrt", of(math::sqrt)}, {"fsqrt_rn", of(math::sqrt)}, {"dsqrt_rn", of(math::sqrt)}, {"rsqrt", of(rsqrt)},
      {"exp", of(math::exp)}, {"fast_exp", of(quick_exp)}, {"exp2", of(math::exp2)}, {"expm1", of(math::expm1)},
      {"exp10", of([](Value x) { return math::pow(like(x, 10), x); })},
      {"log", of(math::log)}, {"log2", of(math::log2)}, {"log10", of(math::log10)}, {"log1p", of(math::log1p)},
      {"pow", of(math::pow)}, {"powi", of(integer_power)},
      {"sin", of(math::sin)}, {"cos", of(math::cos)}, {"tan", of(math::tan)},
      {"asin", of(math::asin)}, {"acos", of(math::acos)}, {"atan", of(math::atan)}, {"atan2", of(math::atan2)},
      {"sinh", of(math::sinh)}, {"cosh", of(math::cosh)}, {"tanh", of(math::tanh)},
      {"asinh", of(math::asinh)}, {"acosh", of(math::acosh)}, {"atanh", of(math::atanh)},
      {"erf", of(math::erf)}, {"erfc", of(math::erfc)}, {"erfcx", of(erfcx)}, {"erfinv", of(erfinv)},
      {"normcdf", of(normal_cdf)}, {"normcdfinv", of(ndtri)}, {"lgamma", of(math::lgamma)},
      {"j0", of([](Value x) { return bessel_j(0, x); })}, {"j1", of([](Value x) { return bessel_j(1, x); })},
      {"y0", of([](Value x) { return bessel_y(0, x); })}, {"y1", of([](Value x) { return bessel_y(1, x); })},
      {"cyl_bessel_i0", of([](Value x) { return bessel_i(0, x, false); })},
      {"cyl_bessel_i1", of([](Value x) { return bessel_i(1, x, false); })},
      {"isnan", of(is_nan)}, {"isnand", of(is_nan)}, {"isinf", of(is_inf)}, {"isinfd", of(is_inf)},
      {"finite", of(is_finite)}, {"isfinited", of(is_finite)}, {"signbit", of(sign_bit)}, {"signbitd", of(sign_bit)},
      {"float_as_int", of([](Value x) { return bitcast(x, Type::I32); })},
      {"float_as_uint", of([](Value x) { return bitcast(x, Type::I32); })},
      {"int_as_float", of([](Value x) { return bitcast(x, Type::F32); })},
      {"uint_as_float", of([](Value x) { return bitcast(x, Type::F32); })},
      {"popc", of(count_ones)}, {"popcll", of(count_ones)}, {"ffs", of(first_set_bit)}, {"ffsll", of(first_set_bit)},
      {"clz", of(count_leading_zeros)}, {"clzll", of(count_leading_zeros)}};
  // clang-format on
  if (const auto known = kFunctions.find(name); known != kFunctions.end()) return known->second;
  return name.starts_with("fast_") ? library_function(name.substr(5)) : Formula();
}

}  // namespace anygpu::triton
