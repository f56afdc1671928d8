
#include "math/elementary.h"
#include "math/polynomials.h"

namespace anygpu::math {
namespace {

using std::numbers::ln2;
using std::numbers::log2e;

// ln 2 in two parts, the first so short that its product with any exponent is exact.
Extended split_ln2(Type type) {
  const double head = is_wide(type) ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  return {constant(type, head), constant(type, (ln2 - head) + 0x1.abc9e3b39803fp-56)};
}

// x = exponent * ln 2 + rest, with |rest| <= ln 2 / 2. Both are junk where exp(x) is zero, infinite or NaN.
struct ExpReduction {
  explicit ExpReduction(Value x) {
    const Value whole = native_round(x * log2e);
    const Extended unit = split_ln2(x.type());
    exponent = convert(whole, Type::I32);
    rest = {fma(whole, -unit.high, x), whole * -unit.low};
  }

  Value exponent;
  Extended rest;
};

// exp(x) from its mantissa and exponent. Most arguments are moderate, and skip the handling of the extremes.
Value assemble_exp(Value x, Value mantissa, Value exponent) {
  const auto extreme = [&] {
    const Value limit = select(is_nan(x), x, select(sign_bit(x), 0, infinity_like(x)));
    return select(less(abs(x), Format(x).wide ? 760 : 110), scale(mantissa, exponent), limit);
  };
  return choose(magnitude_below(x, 6), [&] { return mantissa * power_of_two(exponent, x.type()); }, extreme);
}

Value expm1_reduced(Value x) { return fma(x * x, evaluate(kExp, x), x); }

// |x| = (1 + fraction) * 2^exponent, with 1 + fraction between the square roots of 1/2 and 2.
struct LogReduction {
  explicit LogReduction(Value x) {
    const Decomposed parts = decompose(x, std::numbers::sqrt2 / 2);
    fraction = parts.mantissa - 1;
    exponent = convert(parts.exponent, x.type());
  }

  Value fraction, exponent;
};

Value with_log_specials(Value x, Value logarithm) {
  const auto unusual = [&] {
    return select(is_zero(x), -infinity_like(x),
                  select(sign_bit(x), nan_like(x), select(is_finite(x), logarithm, x)));
  };
  return choose(is_positive_normal(x), [&] { return logarithm; }, unusual);
}

// log |x| to about ten bits more than a float holds, as 2 atanh(s) with s = f / (2 + f).
Extended extended_log(Value x) {
  const Type type = x.type();
  const auto [f, exponent] = LogReduction(x);
  const Value inverse = 1 / (f + 2), s = f * inverse;
  const Value s_low = minus_product(f - 2 * s, s, f) * inverse;
  const Extended square = exact_product(s, s);
  const Extended cube = exact_product(square.high, s);
  const Value cube_low = fma(square.low, s, fma(3 * square.high, s_low, cube.low));
  const Extended factor = extended_constant(type, 0x1.5555555555555p-1, 0x1.5555555555555p-55);
  const Extended tail = multiply({cube.high, cube_low},
                                 {factor.high, fma(square.high, evaluate(kAtanh, square.high), factor.low)});
  const Extended series = exact_sum(2 * s, tail.high), unit = split_ln2(type);
  const Extended total = exact_sum(exponent * unit.high, series.high);
  return exact_sum(total.high, total.low + fma(exponent, unit.low, series.low + fma(2, s_low, tail.low)));
}

Value log_times(Value x, double factor, double factor_low) {
  if (is_complex(x.type())) return complex_log(x) * factor;
  return with_log_specials(
      x, rounded(multiply(extended_log(x), extended_constant(x.type(), factor, factor_low))));
}

Value integer_pow(Value base, Value exponent) {
  Variable result(like(base, 1)), square(base), bits(exponent);
  repeat([&] {
    break_unless(bits > 0);
    result = select((bits & 1) != 0, result * square, result);
    square = square * square;
    bits = bits >> 1;
  });
  const Value of_unit = select((exponent & 1) != 0, base, 1);
  return select(exponent < 0, select(base == 1 || base == -1, of_unit, 0), result);
}

// C's rules for every base and exponent, given |base|^exponent for the finite non-zero ones.
Value with_pow_specials(Value base, Value exponent, Value power) {
  const Value whole = equal(trunc(exponent), exponent), half = exponent * 0.5;
  const Value odd = whole && !equal(trunc(half), half);
  const Value at_limit = is_zero(base) || is_inf(base) || is_inf(exponent);
  const Value limit = select(less(abs(base), 1) ^ sign_bit(exponent), 0, infinity_like(base));
  const Value magnitude = select(equal(abs(base), 1), 1, select(at_limit, limit, power));
  const Value undefined = is_nan(base) || is_nan(exponent) || (sign_bit(base) && !at_limit && !whole);
  const Value result = select(undefined, nan_like(base), negate_if(sign_bit(base) && odd, magnitude));
  return select(is_zero(exponent) || equal(base, 1), 1, result);
}

}  // namespace

Value scaled_exp(Value x, int exponent) {
  const ExpReduction reduced(x);
  return assemble_exp(x, 1 + expm1_reduced(rounded(reduced.rest)), reduced.exponent + exponent);
}

Value exp_times(Value x, Value factor) {
  const ExpReduction reduced(x);
  const Value product =
      assemble_exp(x, (1 + expm1_reduced(rounded(reduced.rest))) * factor, reduced.exponent);
  return select(is_nan(factor), factor, product);
}

Value exp(Value x) { return is_complex(x.type()) ? complex_exp(x) : scaled_exp(x, 0); }

Value exp_extended(const Extended& x) {
  const ExpReduction reduced(x.high);
  const auto [rest, rest_low] = exact_sum(reduced.rest.high, reduced.rest.low + x.low);
  const Extended head = exact_sum(like(rest, 1), rest);
  const Value tail = fma(rest * rest, evaluate(kExp, rest), fma(rest_low, head.high, head.low));
  return assemble_exp(x.high, head.high + tail, reduced.exponent);
}

Value exp2(Value x) {
  if (is_complex(x.type())) return complex_exp(x * ln2);
  const Value whole = native_round(x);
  return assemble_exp(x * ln2, 1 + expm1_reduced((x - whole) * ln2), convert(whole, Type::I32));
}

Value expm1(Value x) {
  if (is_complex(x.type())) return complex_expm1(x);
  const auto extreme = [&] {
    const ExpReduction reduced(x);
    const Value mantissa = 1 + expm1_reduced(rounded(reduced.rest));
    return select(magnitude_below(x, 0), x, assemble_exp(x, mantissa, reduced.exponent) - 1);
  };
  return choose(magnitude_within(x, -60, 6), [&] { return expm1_moderate(x); }, extreme);
}

Value expm1_moderate(Value x) {
  const ExpReduction reduced(x);
  const Value power = power_of_two(reduced.exponent, x.type());
  return fma(power, expm1_reduced(rounded(reduced.rest)), power - 1);
}

Value log(Value x) { return is_complex(x.type()) ? complex_log(x) : with_log_specials(x, log_of_regular(x)); }

Value log_of_regular(Value x) {
  const auto [f, exponent] = LogReduction(x);
  const Extended unit = split_ln2(x.type());
  const Value tail = fma(f * f, fma(f, evaluate(kLog, f), -0.5), exponent * unit.low);
  return fma(exponent, unit.high, f + tail);
}

// The CPU divides by a complex constant, which spreads an infinity to the other part as NaN.
Value log2(Value x) {
  return is_complex(x.type()) ? divide(complex_log(x), ln2) : log_times(x, log2e, 0x1.777d0ffda0d24p-56);
}
Value log10(Value x) { return log_times(x, std::numbers::log10e, 0x1.95355baaafad3p-57); }

Value log1p(Value x) {
  if (is_complex(x.type())) return complex_log1p(x);
  const Value sum = 1 + x;
  const Value lost = select(magnitude_within(sum, -60, 60), (x - (sum - 1)) / sum, 0);
  return select(magnitude_below(x, -60), x, log(sum) + lost);
}

Value xlogy(Value x, Value y) { return select(is_nan(y), y, select(is_zero(x), 0, x * log(y))); }

Value logaddexp(Value a, Value b) {
  const Value ascending = less(real(a), real(b)), larger = select(ascending, b, a),
              smaller = select(ascending, a, b);
  const Value both_infinite = is_inf(real(a)) && equal(real(a), real(b)),
              sum = larger + log1p(exp(smaller - larger));
  if (!is_complex(a.type())) return select(both_infinite, a, sum);
  const Value of_infinities = choose(
      both_infinite && !sign_bit(real(a)), [&] { return log(exp(a) + exp(b)); }, [&] { return smaller; });
  return select(is_nan(a) || is_nan(b), complex(nan_like(real(a)), nan_like(real(a))),
                select(both_infinite, of_infinities, sum));
}

Value pow(Value base, Value exponent) {
  if (is_complex(base.type())) return complex_pow(base, exponent);
  if (is_integer(base.type())) return integer_pow(base, exponent);
  const Extended logarithm = extended_log(base);
  const Extended product = exact_product(logarithm.high, exponent);
  const Value power = exp_extended({product.high, fma(logarithm.low, exponent, product.low)});
  const Value plain = is_positive_normal(base) && magnitude_below(exponent, 100);
  return choose(plain, [&] { return power; }, [&] { return with_pow_specials(base, exponent, power); });
}

Value sigmoid(Value x) { return reciprocal(1 + exp(-x)); }

}  // namespace anygpu::math
