#include "math/elementary.h"

namespace anygpu::math {
namespace {

// Far enough from overflow and underflow for products and their errors to be exact.
Value is_moderate(Value x) {
  const int limit = Format(x).wide ? 400 : 40;
  return magnitude_within(x, -limit, limit);
}

Value is_regular(Value x) { return is_finite(x) && !is_zero(x); }

Value clamp_exponent(Value exponent, Type type) {
  const int limit = 2 * (Format(type).bias - 1);
  return max(min(exponent, limit), -limit);
}

// The remainder of the mantissas, shifting in as many bits at a time as an integer has room for.
Value fmod_magnitudes(Value a, Value b) {
  const Format format(a);
  const auto [a_mantissa, a_exponent] = decompose(a);
  const auto [b_mantissa, b_exponent] = decompose(b);
  const Value divisor = integer_mantissa(b_mantissa);
  Variable rest(integer_mantissa(a_mantissa) % divisor), shifts(a_exponent - b_exponent);
  repeat([&] {
    break_unless(shifts > 0);
    const Value count = min(shifts, format.wide ? 11 : 8);
    rest = (rest << count) % divisor;
    shifts = shifts - count;
  });
  return scale(convert(rest, a.type()), b_exponent - format.fraction_bits);
}

// Subnormals stand in as a small normal number, which rounds the same way.
Value round_with(Value (*native)(Value), Value x) {
  if (!is_float(x.type())) return x;
  const Value tiny = magnitude_below(x, -2) && !is_zero(x);
  return copysign(native(select(tiny, copysign(0.25, x), x)), x);
}

Value signs_differ(Value rest, Value b) { return !is_zero(rest) && (sign_bit(rest) ^ sign_bit(b)); }

}  // namespace

Value sqrt_moderate(Value x) {
  const Value inverse = native_rsqrt(x), root = x * inverse;
  return fma(minus_product(x, root, root), inverse * 0.5, root);
}

Value divide_moderate(Value a, Value b) {
  const Value estimate = 1 / b;
  const Value inverse = fma(minus_product(like(b, 1), b, estimate), estimate, estimate);
  const Value quotient = a * inverse;
  return fma(minus_product(a, quotient, b), inverse, quotient);
}

Value divide(Value a, Value b) {
  unify(a, b);
  if (is_complex(a.type())) return complex_divide(a, b);
  // Outside the branch, quotients share the inverse of their divisor.
  const Value usual = divide_moderate(a, b);
  return choose(
      is_moderate(a) && is_moderate(b), [&] { return usual; },
      [&] {
        const auto [a_mantissa, a_exponent] = decompose(a);
        const auto [b_mantissa, b_exponent] = decompose(b);
        const Value scaled =
            scale(divide_moderate(a_mantissa, b_mantissa), clamp_exponent(a_exponent - b_exponent, a.type()));
        const Value overflows = is_inf(a) || is_zero(b), vanishes = is_zero(a) || is_inf(b);
        const Value magnitude = select(overflows, infinity_like(a), select(vanishes, 0, scaled));
        const Value undefined = is_nan(a) || is_nan(b) || (overflows && vanishes);
        return select(undefined, nan_like(a), negate_if(sign_bit(a) ^ sign_bit(b), magnitude));
      });
}

Value sqrt(Value x) {
  if (is_complex(x.type())) return complex_sqrt(x);
  return choose(
      is_moderate(x) && !sign_bit(x), [&] { return sqrt_moderate(x); },
      [&] {
        const auto [mantissa, exponent] = decompose(x);
        const Value root = sqrt_moderate(select((exponent & 1) == 0, mantissa, mantissa * 2));
        const Value scaled = root * power_of_two(exponent >> 1, x.type());
        return select(less(x, 0), nan_like(x), select(is_regular(x), scaled, x));
      });
}

Value rsqrt(Value x) { return reciprocal(sqrt(x)); }

Value hypot(Value a, Value b) {
  const auto length = [](Value x, Value y) { return sqrt_moderate(fma(x, x, y * y)); };
  return choose(
      is_moderate(a) && is_moderate(b), [&] { return length(a, b); },
      [&] {
        const Value larger = maximum(abs(a), abs(b)), smaller = minimum(abs(a), abs(b));
        const Decomposed x = decompose(larger), y = decompose(smaller);
        const Value ratio = power_of_two(max(y.exponent - x.exponent, -60), a.type());
        const Value scaled = scale(length(x.mantissa, y.mantissa * ratio), x.exponent);
        return select(is_inf(a) || is_inf(b), infinity_like(a), select(is_regular(smaller), scaled, larger));
      });
}

Value floor(Value x) { return round_with(native_floor, x); }
Value ceil(Value x) { return is_float(x.type()) ? -floor(-x) : x; }
Value trunc(Value x) { return round_with(native_trunc, x); }
Value round(Value x) { return round_with(native_round, x); }

Value sign(Value x) {
  if (x.type() == Type::Bool) return x;
  // Some compilers turn a choice between -1 and 0 into a negation, which gives -0.
  if (!is_complex(x.type())) return convert(less(0, x), x.type()) - convert(less(x, 0), x.type());
  return select(is_zero(x), 0, divide(x, complex(abs(x), 0)));
}

Value fmod(Value a, Value b) {
  if (!is_float(a.type())) return a % b;
  const Value undefined = !is_finite(a) || is_nan(b) || is_zero(b);
  return choose(
      undefined || less(abs(a), abs(b)), [&] { return select(undefined, nan_like(a), a); },
      [&] { return copysign(fmod_magnitudes(a, b), a); });
}

Value remainder(Value a, Value b) {
  const Value rest = fmod(a, b);
  return select(signs_differ(rest, b), gradual_add(rest, b), rest);
}

Value floor_divide(Value a, Value b) {
  const Value rest = fmod(a, b), adjustment = convert(signs_differ(rest, b), a.type());
  if (!is_float(a.type())) return a / b - adjustment;
  // Python's rule: the quotient of what is left after the remainder, which is whole but for rounding.
  const Value quotient = divide(gradual_add(a, -rest), b) - adjustment, whole = floor(quotient),
              plain = divide(a, b);
  const Value nearest = select(less(0.5, quotient - whole), whole + 1, whole);
  return select(is_zero(b), plain, select(is_zero(quotient), copysign(0, plain), nearest));
}

Value trunc_divide(Value a, Value b) { return is_float(a.type()) ? trunc(divide(a, b)) : a / b; }

Value shift_left(Value x, Value count) {
  const uint32_t last = 8 * size_of(x.type()) - 1;
  return select(count < 0 || count > last, 0, x << (count & last));
}

Value shift_right(Value x, Value count) {
  const uint32_t last = 8 * size_of(x.type()) - 1;
  return x >> select(count < 0 || count > last, last, count);
}

Value gcd(Value a, Value b) {
  Variable x(a), y(b);
  repeat([&] {
    break_unless(x != 0);
    const Value divisor = x;
    x = y % divisor;
    y = divisor;
  });
  return y;
}

}  // namespace anygpu::math
