#include "math/soft_double.h"

// No sum of float32 terms overflows in float64, or is subnormal there.
namespace anygpu::math::soft_double {
namespace {

constexpr int kFractionBits = 52, kBias = 1023;
constexpr uint64_t kLeadingOne = uint64_t{1} << kFractionBits, kInfinity = 2047 * kLeadingOne,
                   kNan = kInfinity + kLeadingOne / 2;

Value bits64(uint64_t bits) { return from_bits(Type::U64, bits); }
Value magnitude_of(Value number) { return bitcast(abs(number), Type::U64); }
Value with_sign(Value is_negative, Value magnitude) {
  return negate_if(is_negative, bitcast(magnitude, Type::I64));
}
Value biased_exponent(Value magnitude) { return high(magnitude) >> (kFractionBits - 32); }
Value in_exponent_field(Value biased) { return join(Type::U64, u32(0), biased << (kFractionBits - 32)); }
Value mantissa_of(Value magnitude) { return (magnitude & bits64(kLeadingOne - 1)) | bits64(kLeadingOne); }

// The last bit is set if any was lost, so that the result still rounds the right way.
Value shift_out(Value x, Value count) {
  const Value kept = x >> count;
  return kept | convert((kept << count) != x, Type::U64);
}

// The bit below the highest is cleared, or the conversion could round up to the next power of two.
Value highest_bit(Value x) {
  const Value is_short = high(x) == 0, word = select(is_short, low(x), high(x));
  return (bitcast(convert(word & ~(word >> 1), Type::F32), Type::U32) >> 23) - 127 +
         select(is_short, u32(0), 32);
}

}  // namespace

Value from_float(Value x) {
  const auto [mantissa, exponent] = decompose(x);
  const Value regular = in_exponent_field(bitcast(exponent + (kBias - 1), Type::U32)) +
                        (convert(integer_mantissa(mantissa), Type::U64) << (kFractionBits - 23));
  const Value special = select(is_nan(x), bits64(kNan), bits64(kInfinity));
  return with_sign(sign_bit(x), select(is_zero(x), 0, select(math::is_finite(x), regular, special)));
}

Value to_float(Value number) {
  constexpr int kKept = 30;  // bits of the fraction, which then fit in a word
  const Value magnitude = magnitude_of(number),
              mantissa =
                  convert(low(shift_out(mantissa_of(magnitude), u32(kFractionBits - kKept))), Type::F32),
              regular = scale(mantissa, bitcast(biased_exponent(magnitude), Type::I32) - (kBias + kKept));
  const Value special = select(magnitude == bits64(kInfinity), infinity_like(mantissa), nan_like(mantissa));
  return select(number == 0, 0, negate_if(number < 0, select(is_finite(number), regular, special)));
}

Value add(Value a, Value b) {
  constexpr int kGuard = 9, kTop = kFractionBits + kGuard + 1;  // the highest bit that a sum can have
  const Value swaps = magnitude_of(a) < magnitude_of(b), larger = select(swaps, b, a),
              smaller = select(swaps, a, b), exponent = biased_exponent(magnitude_of(larger)),
              gap = min(exponent - biased_exponent(magnitude_of(smaller)), 63), cancels = (a ^ b) < 0;
  const Value first = mantissa_of(magnitude_of(larger)) << kGuard,
              second = shift_out(mantissa_of(magnitude_of(smaller)) << kGuard, gap),
              sum = select(cancels, first - second, first + second);
  const Value lead = (kTop - highest_bit(sum)) & 63, aligned = sum << lead,
              rounded = (aligned + ((1 << kGuard) - 1) + ((aligned >> (kGuard + 1)) & 1)) >> (kGuard + 1);
  // The leading one adds to the exponent, as does a carry out of the rounding.
  const Value regular =
      select(sum == 0, 0, with_sign(larger < 0, in_exponent_field(exponent - lead) + rounded));
  const Value special = select(cancels && !is_finite(smaller), from_bits(Type::I64, kNan), larger);
  return select(smaller == 0 || !is_finite(larger), special, regular);
}

Value is_finite(Value number) { return magnitude_of(number) < bits64(kInfinity); }

}  // namespace anygpu::math::soft_double
