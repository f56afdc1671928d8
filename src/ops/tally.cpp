#include "ops/lookup.h"

namespace anygpu::ops {
namespace {

constexpr uint32_t kSign = 0x80000000, kInfinity = 0x7f800000, kFractionBits = 23, kBias = 127;

Value magnitude_bits(Value x) { return bitcast(x, Type::U32) & ~kSign; }
Value exponent_field(Value magnitude) { return max(magnitude >> kFractionBits, 1); }

// Under such a peak only signs matter: the sum's low word counts positive peaks, its high word negative ones.
Value is_special(Value peak) { return peak == 0 || peak >= kInfinity; }

}  // namespace

Value to_tally(Combine combine, Value x) {
  const bool floating = is_float(x.type());
  const Value bits = bitcast(floating ? x : convert(x, Type::I32), Type::U32);
  if (combine == Combine::Add) return floating ? magnitude_bits(x) : bits;
  const Value key = floating ? select(bits >= kSign, ~bits, bits ^ kSign) : bits ^ kSign;
  return select(is_nan(x), UINT32_MAX, combine == Combine::Max ? key : ~key);
}

Value from_tally(Combine combine, Value word, Type type) {
  const Value key = combine == Combine::Min ? ~word : word;
  if (is_float(type)) return bitcast(select(key >= kSign, key ^ kSign, ~key), type);
  return cast(bitcast(combine == Combine::Add ? word : key ^ kSign, Type::I32), type);
}

int64_t spare_bits(int64_t terms) {
  return 62 - int64_t{kFractionBits} - static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(terms)));
}

Value to_fixed_point(Value x, Value peak, Value spare) {
  const Value magnitude = magnitude_bits(x), exponent = exponent_field(magnitude), negative = sign_bit(x);
  const Value mantissa = convert(magnitude - ((exponent - 1) << kFractionBits), Type::I64);
  const Value units = (mantissa << spare) >> min(exponent_field(peak) - exponent, 63);
  const Value counted = join(Type::I64, convert(magnitude == peak && !negative, Type::U32),
                             convert(magnitude == peak && negative, Type::U32));
  return select(is_special(peak), counted, negate_if(negative, units));
}

Value from_fixed_point(Value sum, Value peak, Value spare) {
  const Value unit = bitcast(exponent_field(peak) - spare - (kBias + kFractionBits), Type::I32);
  const Value regular = scale(convert(sum, Type::F32), unit);
  const Value cancels = peak != 0 && low(sum) != 0 && high(sum) != 0;
  const Value special = bitcast(select(low(sum) == 0, peak | kSign, peak), Type::F32);
  return select(is_special(peak), select(cancels, nan_like(special), special), regular);
}

}  // namespace anygpu::ops
