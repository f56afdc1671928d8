
#include "math/elementary.h"
#include "math/polynomials.h"

namespace anygpu::math {
namespace {

using std::numbers::pi;

// The bits of 2 / pi, after two words of zeros.
constexpr std::array<uint32_t, 40> kTwoOverPi = {
    0,          0,          0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041,
    0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0, 0x06492eea, 0x09d1921c, 0xfe1deb1c, 0xb129a73e,
    0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639, 0x835339f4, 0x9c845f8b, 0xbdf9283b,
    0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f, 0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d,
    0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08, 0x56033046, 0xfc7b6bab};

Extended half_pi(Type type) { return extended_constant(type, pi / 2, 0x1.1a62633145c07p-54); }

// Both reductions return {rest, quadrant}, where x = quadrant * pi / 2 + rest and |rest| <= pi / 4.

// Cody and Waite's: pi / 2 in pieces whose products with the quadrant are exact.
Values reduce_small(Value x) {
  constexpr std::array kNarrow = {0x1.921ep+0, 0x1.b544p-16, 0x1.0b46p-34, 0x1.1a62633145c07p-54};
  constexpr std::array kWide = {0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104};
  const Value quadrant = native_round(x * (2 / pi));
  for (const double piece : Format(x).wide ? kWide : kNarrow) x = fma(quadrant, -piece, x);
  return {x, convert(quadrant, Type::U32)};
}

// `count` words of the table from bit `position` on, the most significant first. The table passes
// through a shifter of selects, since it cannot be indexed.
Values table_window(Value position, size_t count, int word_index_bits) {
  Values words(count + (size_t{1} << word_index_bits));
  for (size_t i = 0; i < words.size(); ++i) words[i] = u32(i < kTwoOverPi.size() ? kTwoOverPi[i] : 0);
  for (size_t step = size_t{1} << (word_index_bits - 1); step > 0; step /= 2) {
    const Value moves = (position & (32 * step)) != 0;
    for (size_t i = 0; i < count + step; ++i) words[i] = select(moves, words[i + step], words[i]);
  }
  const Value shift = position & 31;
  for (size_t i = 0; i < count; ++i) words[i] = (words[i] << shift) | (words[i + 1] >> 1 >> (31 - shift));
  words.resize(count);
  return words;
}

// Adds words * factor * 2^(32 * places) to `sum`, dropping what overflows.
void multiply_add(Values& sum, const Values& words, Value factor, size_t places) {
  Value carry = u32(0);
  for (size_t i = words.size(); i-- > places;) {
    const Value product = words[i] * factor, with_carry = product + carry,
                total = with_carry + sum[i - places];
    carry = mul_high(words[i], factor) + convert(with_carry < product, Type::U32) +
            convert(total < with_carry, Type::U32);
    sum[i - places] = total;
  }
}

// Payne and Hanek's: only the bits of 2 / pi that matter to x * 2 / pi modulo 4, in fixed point.
Values reduce_large(Value x) {
  const Format format(x);
  const Type type = x.type();
  const size_t count = format.wide ? 6 : 3;
  const Value position = convert(decompose(x).exponent + (62 - format.fraction_bits), Type::U32);
  const Values window = table_window(position, count, format.wide ? 6 : 3);
  const Value mantissa = integer_mantissa(x);
  Values product(count, u32(0));
  multiply_add(product, window, convert(mantissa, Type::U32), 0);
  if (format.wide) multiply_add(product, window, high(mantissa), 1);

  const Value quadrant = (product[0] + (1U << 29)) >> 30, negative = (product[0] & (1U << 29)) != 0;
  Extended fraction = {like(x, 0), like(x, 0)};
  for (size_t half = 0; half < 2 * count; ++half) {
    const Value word = select(negative, ~product[half / 2], product[half / 2]);
    const Value piece = (half % 2 == 0 ? word >> 16 : word) & (half == 0 ? 0x3fff : 0xffff);
    const Extended sum =
        exact_sum(fraction.high, convert(piece, type) * std::ldexp(1.0, -14 - 16 * static_cast<int>(half)));
    fraction = {sum.high, fraction.low + sum.low};
  }
  return {negate_if(negative, rounded(multiply(fraction, half_pi(type)))), quadrant};
}

Value odd_series(const Polynomial& tail, Value x) {
  const Value square = x * x;
  return fma(x * square, evaluate(tail, square), x);
}

Value cosine_series(Value x) { return fma(x * x, fma(x * x, evaluate(kCos, x * x), -0.5), 1); }

// Odd functions with slope 1 return tiny arguments as they are, with their sign and their subnormal bits.
Value unless_tiny(Value x, Value result) { return select(magnitude_below(x, -30), x, result); }

// turns * pi / 2 - angle, for 1 or 2 quarter turns.
Value complement(int turns, Value angle) {
  const Extended quarter = half_pi(angle.type());
  return quarter.high * turns - (angle - quarter.low * turns);
}

// asin |x| below one half; above it, half of acos |x|.
Value asin_reduced(Value x) {
  return odd_series(kAsin, select(magnitude_below(x, -1), abs(x), sqrt((1 - abs(x)) * 0.5)));
}

}  // namespace

SinCos sincos(Value x) {
  const Values reduced = branch(
      magnitude_below(x, Format(x).wide ? 20 : 8), [&] { return reduce_small(abs(x)); },
      [&] { return reduce_large(abs(x)); });
  const Value rest = reduced[0], quadrant = reduced[1];
  const Value sine = odd_series(kSin, rest), cosine = cosine_series(rest);
  const Value swapped = (quadrant & 1) != 0;
  const auto defined = [&](Value result) { return select(is_finite(x), result, nan_like(x)); };
  return {
      defined(unless_tiny(x, negate_if(((quadrant & 2) != 0) ^ sign_bit(x), select(swapped, cosine, sine)))),
      defined(negate_if(((quadrant + 1) & 2) != 0, select(swapped, sine, cosine)))};
}

SinCos sincos_of_small(Value x) {
  const Values reduced = reduce_small(x);
  const Value quadrant = reduced[1], swapped = (quadrant & 1) != 0, sine = odd_series(kSin, reduced[0]),
              cosine = cosine_series(reduced[0]);
  return {negate_if((quadrant & 2) != 0, select(swapped, cosine, sine)),
          negate_if(((quadrant + 1) & 2) != 0, select(swapped, sine, cosine))};
}

Value sin(Value x) { return is_complex(x.type()) ? over_i(sinh(times_i(x))) : sincos(x).sin; }
Value cos(Value x) { return is_complex(x.type()) ? cosh(times_i(x)) : sincos(x).cos; }

Value tan(Value x) {
  if (is_complex(x.type())) return over_i(tanh(times_i(x)));
  const auto [sine, cosine] = sincos(x);
  return unless_tiny(x, divide(sine, cosine));
}

Value asin(Value x) {
  if (is_complex(x.type())) return over_i(asinh(times_i(x)));
  const Value angle = asin_reduced(x);
  return unless_tiny(x, copysign(select(magnitude_below(x, -1), angle, complement(1, 2 * angle)), x));
}

Value acos(Value x) {
  if (is_complex(x.type())) return complex_acos(x);
  const Value angle = asin_reduced(x);
  const Value outer = select(sign_bit(x), complement(2, 2 * angle), 2 * angle);
  return select(magnitude_below(x, -1), complement(1, copysign(angle, x)), outer);
}

Value atan(Value x) {
  return is_complex(x.type()) ? over_i(atanh(times_i(x))) : unless_tiny(x, atan2(x, like(x, 1)));
}

Value atan2(Value y, Value x) {
  const Value steep = less(abs(x), abs(y));
  const Value smaller = abs(select(steep, x, y)), larger = abs(select(steep, y, x));
  const Value ratio = select(is_zero(larger), 0, select(is_inf(smaller), 1, divide(smaller, larger)));
  const Value octant = odd_series(kAtan, ratio), quadrant = select(steep, complement(1, octant), octant);
  const Value angle = copysign(select(sign_bit(x), complement(2, quadrant), quadrant), y);
  return select(is_nan(x) || is_nan(y), nan_like(x), angle);
}

}  // namespace anygpu::math
