
#include "math/elementary.h"

// Special values follow Annex G of the C standard; the inverse functions use Kahan's formulas.
namespace anygpu::math {
namespace {

using std::numbers::ln2;
using std::numbers::pi;

// A product in which zero beats infinity and NaN.
Value times_or_zero(Value size, Value direction) {
  return select(is_zero(direction), negate_if(sign_bit(size), direction), size * direction);
}

// size * direction, where size = exp(x) * 2^exponent may overflow although the product does not.
Value grow(Value x, int exponent, Value size, Value direction) {
  const Value rescued = scaled_exp(x, exponent - 20) * direction * 0x1p20;
  return select(is_inf(size) && is_finite(x) && !is_zero(direction), negate_if(sign_bit(size), rescued),
                times_or_zero(size, direction));
}

// Whether squaring a part could overflow. Infinity and NaN count.
Value is_huge(Value z) { return !magnitude_below(real(z), 50) || !magnitude_below(imag(z), 50); }

Value log_magnitude(Value z) {
  const Value larger = maximum(abs(real(z)), abs(imag(z))), smaller = minimum(abs(real(z)), abs(imag(z)));
  const Value huge = !magnitude_below(larger, 100), factor = select(huge, like(larger, 0.5), 1);
  const Value far = log(select(huge, abs(z * factor), abs(z))) + select(huge, like(larger, ln2), 0);
  return select(magnitude_within(larger, -1, 1), 0.5 * log1p(fma(larger - 1, larger + 1, smaller * smaller)),
                far);
}

// C's product, which is infinite rather than NaN if a factor is.
Value multiply_keeping_infinity(Value a, Value b) {
  const auto direction = [](Value z) {
    const auto part = [&](Value x) {
      return copysign(select(is_inf(z), convert(is_inf(x), x.type()), select(is_nan(x), 0, x)), x);
    };
    return complex(part(real(z)), part(imag(z)));
  };
  const Value product = a * b,
              lost = is_nan(real(product)) && is_nan(imag(product)) && (is_inf(a) || is_inf(b));
  return select(lost, direction(a) * direction(b) * infinity_like(real(a)), product);
}

// A power of two that moves `z` away from the ends of the range, and its inverse.
std::pair<Value, Value> margin(Value z) {
  const int bias = Format(z).bias;
  const auto below = [&](int exponent) {
    return magnitude_below(real(z), exponent) && magnitude_below(imag(z), exponent);
  };
  const Value tiny = below(30 - bias), moderate = below(bias - 3), one = like(real(z), 1);
  return {select(tiny, 0x1p30, select(moderate, one, 0x1p-4)),
          select(tiny, 0x1p-30, select(moderate, one, 0x1p4))};
}

Value power_by_logarithm(Value base, Value exponent) {
  const Value product = multiply_keeping_infinity(exponent, complex_log(base));
  // The NaN that x86 makes is negative, which shows in the sign of a zero here.
  return complex_exp(
      complex(real(product), copysign(imag(product), select(is_nan(imag(product)), -1, imag(product)))));
}

}  // namespace

Value angle(Value z) {
  if (is_complex(z.type())) return atan2(imag(z), real(z));
  return select(is_nan(z), z, select(less(z, 0), like(z, pi), 0));
}

// Smith's method, which divides through by the divisor's larger part. The margins keep its steps normal.
Value complex_divide(Value dividend, Value divisor) {
  const auto [a_scale, a_unit] = margin(dividend);
  const Value b_scale = margin(divisor).first, a = dividend * a_scale, b = divisor * b_scale;
  const Value flat = less_equal(abs(imag(b)), abs(real(b)));
  const Value larger = select(flat, real(b), imag(b)), smaller = select(flat, imag(b), real(b));
  const Value first = select(flat, real(a), imag(a)), second = select(flat, imag(a), real(a));
  const Value ratio = divide(smaller, larger), factor = reciprocal(larger + smaller * ratio);
  const Value quotient =
      complex(first + second * ratio, select(flat, second - first * ratio, first * ratio - second)) * factor;
  return select(is_zero(divisor), dividend * infinity_like(ratio), quotient * (a_unit * b_scale));
}

Value complex_sqrt(Value z) {
  const Value x = real(z), y = imag(z);
  const Value huge = is_huge(z), factor = select(huge, like(x, 0.125), 2);
  const Value larger = sqrt(abs(x) * factor + abs(z * factor)) * select(huge, like(x, 2), 0.5);
  const Value smaller = select(is_zero(z), 0, divide(abs(y), 2 * larger));
  const Value root =
      complex(select(sign_bit(x), smaller, larger), copysign(select(sign_bit(x), larger, smaller), y));
  return select(is_inf(y), complex(abs(y), y), root);
}

Value complex_exp(Value z) {
  const Value x = real(z), size = exp(x);
  const auto [sine, cosine] = sincos(imag(z));
  const Value of_infinity =
      select(sign_bit(x), complex(like(x, 0), copysign(0, imag(z))), complex(x, nan_like(x)));
  return select(is_inf(x) && !is_finite(imag(z)), of_infinity,
                complex(grow(x, 0, size, cosine), grow(x, 0, size, sine)));
}

Value complex_expm1(Value z) {
  const auto [sine, cosine] = sincos(imag(z));
  const Value half = sin(imag(z) * 0.5);
  return complex(expm1(real(z)) * cosine - 2 * half * half, exp(real(z)) * sine);
}

Value complex_log(Value z) { return complex(log_magnitude(z), angle(z)); }

Value complex_log1p(Value z) {
  const Value x = real(z), y = imag(z), near_zero = magnitude_below(x, -1) && magnitude_below(y, -1);
  const Value sum = complex(x + 1, y), rounded = complex(real(sum) - 1, y);
  const Value along = select(near_zero, 0.5 * log1p(fma(x, 2 + x, y * y)), log_magnitude(sum));
  const Value result = complex(along, angle(sum));
  // Where the sum is inexact the CPU multiplies by a correction, which decides the sign of a zero.
  const Value across = choose(
      is_zero(imag(result)) && is_finite(x) && !equal(rounded, z),
      [&] { return imag(result * divide(z, rounded)); }, [&] { return imag(result); });
  return select(equal(sum, like(z, 1)), z, complex(along, across));
}

Value complex_pow(Value base, Value exponent) { return in_double(power_by_logarithm, base, exponent); }

Value complex_sinh(Value z) {
  const Value x = real(z);
  const auto [sine, cosine] = sincos(imag(z));
  const Value along =
      select(is_nan(cosine) && (is_zero(x) || is_inf(x)), x, grow(abs(x), -1, sinh(x), cosine));
  return complex(along, grow(abs(x), -1, cosh(x), sine));
}

Value complex_cosh(Value z) {
  const Value x = real(z);
  const auto [sine, cosine] = sincos(imag(z));
  const Value along = select(is_nan(cosine) && is_inf(x), abs(x), grow(abs(x), -1, cosh(x), cosine));
  return complex(along, select(is_nan(sine) && is_zero(x), x, grow(abs(x), -1, sinh(x), sine)));
}

Value complex_tanh(Value z) {
  const Value x = real(z), y = imag(z), rising = sinh(x);
  const auto [sine, cosine] = sincos(y);
  const Value denominator = fma(rising, rising, cosine * cosine);
  const Value along = select(is_zero(x), x, divide(rising * cosh(x), denominator));
  const Value near = complex(along, select(is_zero(y), y, divide(sine * cosine, denominator)));
  const Value faded =
      select(is_finite(y) || is_finite(x), 4 * sine * cosine * exp(-2 * abs(x)), copysign(0, y));
  return select(less(22, abs(x)) && !is_nan(faded), complex(copysign(1, x), faded), near);
}

Value complex_asinh(Value z) {
  const Value x = abs(real(z)), y = abs(imag(z));
  const Value below = complex_sqrt(complex(1 + y, -x)), above = complex_sqrt(complex(1 - y, x));
  const Value near = complex(asinh(real(below) * imag(above) - imag(below) * real(above)),
                             atan2(y, real(below) * real(above) - imag(below) * imag(above)));
  const Value result = select(is_huge(z), complex_log(complex(x, y)) + ln2, near);
  return complex(copysign(real(result), real(z)), copysign(select(is_zero(y), 0, imag(result)), imag(z)));
}

Value complex_acosh(Value z) {
  const Value below = complex_sqrt(complex(real(z) - 1, imag(z))),
              above = complex_sqrt(complex(real(z) + 1, imag(z)));
  const Value near = complex(asinh(real(below) * real(above) + imag(below) * imag(above)),
                             2 * atan2(imag(below), real(above)));
  const Value far =
      complex(log_magnitude(z) + ln2, select(is_zero(real(z)), copysign(pi / 2, imag(z)), angle(z)));
  return select(is_huge(z), far, near);
}

Value complex_acos(Value z) {
  const Value turned = complex_acosh(z);
  return complex(abs(imag(turned)), -copysign(real(turned), imag(z)));
}

Value complex_atanh(Value z) {
  const Value x = abs(real(z)), y = imag(z), gap = hypot(1 - x, y), length = abs(z);
  const Value near =
      complex(0.25 * log1p(divide(4 * x, gap * gap)), 0.5 * atan2(2 * y, (1 - x) * (1 + x) - y * y));
  const Value far = complex(select(is_inf(z) || is_zero(x), 0, divide(divide(x, length), length)),
                            select(is_nan(y) || (is_nan(x) && !is_inf(y)), nan_like(y), copysign(pi / 2, y)));
  const Value result = select(is_huge(z), far, near);
  return complex(copysign(real(result), real(z)), imag(result));
}

}  // namespace anygpu::math
