#include "math/bits.h"

#include "math/elementary.h"

namespace anygpu::math {
namespace {

constexpr uint32_t kSign = 0x80000000;

Value top_word(Value x) { return is_wide(x.type()) ? high(x) : bitcast(x, Type::U32); }
Value with_top_word(Value x, Value word) {
  return is_wide(x.type()) ? join(x.type(), low(x), word) : bitcast(word, x.type());
}

// The top word without its sign, and with its last bit set if any lower bit is.
Value top_magnitude(Value x) {
  const Value top = top_word(x) & ~kSign;
  return is_wide(x.type()) ? top | convert(low(x) != 0, Type::U32) : top;
}

uint32_t top_word_of_power(const Format& format, int exponent) {
  return static_cast<uint32_t>(exponent + format.bias) << format.top_fraction_bits;
}

Value ordered(Value a, Value b, Value (*compare)(Value, Value)) {
  unify(a, b);
  if (!is_float(a.type())) return compare(a, b);
  return compare(order_key(a), order_key(b)) && !is_nan(a) && !is_nan(b);
}

// In two steps, each by a normal number.
Value times_power_of_two(Value x, Value exponent) {
  const Value half = exponent >> 1;
  return x * power_of_two(half, x.type()) * power_of_two(exponent - half, x.type());
}

Value is_below_normal(Value x) { return magnitude_below(x, 1 - Format(x).bias); }

}  // namespace

Format::Format(Type type)
    : wide(is_wide(real_type(type))),
      fraction_bits(wide ? 52 : 23),
      top_fraction_bits(wide ? 20 : 23),
      bias(wide ? 1023 : 127),
      top_infinity(wide ? 0x7ff00000 : 0x7f800000) {}

Value nan_like(Value x) { return like(x, std::numeric_limits<double>::quiet_NaN()); }
Value infinity_like(Value x) { return like(x, std::numeric_limits<double>::infinity()); }

Value is_nan(Value x) {
  if (is_complex(x.type())) return is_nan(real(x)) || is_nan(imag(x));
  return is_float(x.type()) ? top_magnitude(x) > Format(x).top_infinity : constant(Type::Bool, 0);
}

Value is_inf(Value x) {
  if (is_complex(x.type())) return is_inf(real(x)) || is_inf(imag(x));
  return is_float(x.type()) ? top_magnitude(x) == Format(x).top_infinity : constant(Type::Bool, 0);
}

Value is_finite(Value x) {
  if (is_complex(x.type())) return is_finite(real(x)) && is_finite(imag(x));
  return is_float(x.type()) ? magnitude_below(x, Format(x).bias + 1) : constant(Type::Bool, 1);
}

Value is_zero(Value x) {
  if (is_complex(x.type())) return is_zero(real(x)) && is_zero(imag(x));
  return is_float(x.type()) ? top_magnitude(x) == 0 : x == 0;
}

Value is_positive_normal(Value x) {
  const uint32_t smallest = 1U << Format(x).top_fraction_bits;
  return top_word(x) - smallest < Format(x).top_infinity - smallest;
}

Value sign_bit(Value x) { return is_float(x.type()) ? top_word(x) >= kSign : x < 0; }

Value magnitude_within(Value x, int lowest, int highest) {
  const uint32_t begin = top_word_of_power(Format(x), lowest), end = top_word_of_power(Format(x), highest);
  return (top_word(x) & ~kSign) - begin < end - begin;
}

Value magnitude_below(Value x, int exponent) {
  return (top_word(x) & ~kSign) < top_word_of_power(Format(x), exponent);
}

Value abs(Value x) {
  if (is_complex(x.type())) return hypot(real(x), imag(x));
  if (is_float(x.type())) return with_top_word(x, top_word(x) & ~kSign);
  return is_signed(x.type()) ? select(x < 0, -x, x) : x;
}

Value copysign(Value magnitude, Value sign) {
  magnitude = typed(magnitude, sign.type());
  return with_top_word(magnitude, (top_word(magnitude) & ~kSign) | (top_word(sign) & kSign));
}

Value negate_if(Value condition, Value x) { return select(condition, -x, x); }

Value order_key(Value x) {
  if (!is_float(x.type())) return x;
  return negate_if(sign_bit(x), bitcast(abs(x), signed_type(x.type())));
}

Value from_order_key(Value key, Type type) {
  return is_float(type) ? negate_if(key < 0, bitcast(abs(key), type)) : key;
}

Value equal(Value a, Value b) {
  if (!is_complex(a.type())) return ordered(a, b, operator==);
  b = typed(b, a.type());
  return equal(real(a), real(b)) && equal(imag(a), imag(b));
}

Value less(Value a, Value b) { return ordered(a, b, operator<); }
Value less_equal(Value a, Value b) { return ordered(a, b, operator<=); }

Value maximum(Value a, Value b) {
  b = typed(b, a.type());
  return select(less(a, b) || is_nan(b), b, a);
}

Value minimum(Value a, Value b) {
  b = typed(b, a.type());
  return select(less(b, a) || is_nan(b), b, a);
}

Value next_after(Value from, Value towards) {
  const Value key = order_key(from), goal = order_key(towards);
  const Value next = from_order_key(select(key < goal, key + 1, key - 1), from.type());
  const Value stepped = select(key == goal, towards, select(is_zero(next), copysign(0, from), next));
  return select(is_nan(from) || is_nan(towards), nan_like(from), stepped);
}

Decomposed decompose(Value x, double lowest) {
  const Format format(x);
  const Type type = x.type();
  // A subnormal's bits, read as an integer, are its value in units of the smallest one.
  const auto rescaled = [&] {
    Value units = convert(top_word(x) & ~kSign, type);
    if (format.wide) units = units * 0x1p32 + convert(low(x), type);
    return Values{units, constant(Type::I32, 1 - format.bias - format.fraction_bits)};
  };
  const Values normal = branch(magnitude_below(x, 1 - format.bias), rescaled,
                               [&] { return Values{abs(x), constant(Type::I32, 0)}; });
  const uint32_t threshold = format.wide ? std::bit_cast<uint64_t>(lowest) >> 32
                                         : std::bit_cast<uint32_t>(static_cast<float>(lowest));
  const Value top = top_word(normal[0]),
              exponent = bitcast(top - threshold, Type::I32) >> format.top_fraction_bits;
  return {with_top_word(normal[0], top - bitcast(exponent, Type::U32) * (1U << format.top_fraction_bits)),
          exponent + normal[1]};
}

Value integer_mantissa(Value x) {
  const uint32_t one = 1U << Format(x).top_fraction_bits;
  return bitcast(with_top_word(x, (top_word(x) & (one - 1)) | one), unsigned_type(x.type()));
}

Value power_of_two(Value exponent, Type type) {
  const Format format(type);
  return with_top_word(constant(type, 0), bitcast(exponent + format.bias, Type::U32)
                                              << format.top_fraction_bits);
}

Value scale(Value x, Value exponent) {
  const Value product = times_power_of_two(x, exponent);
  const auto subnormal = [&] {
    const Format format(x);
    const Value units = times_power_of_two(abs(x), min(exponent + format.unit_bits(), 2 * format.bias));
    return copysign(subnormal_of(units), x);
  };
  return choose(is_below_normal(product), subnormal, [&] { return product; });
}

// Between 2^fraction_bits and its double, a float's fraction is a whole number, as a subnormal's is.
Value to_units(Value x) {
  const Format format(x);
  const Value raised = with_top_word(x, top_word(abs(x)) + top_word_of_power(format, format.fraction_bits));
  return select(is_below_normal(x), copysign(raised - std::ldexp(1.0, format.fraction_bits), x),
                product_in_units(x, like(x, 1)));
}

Value product_in_units(Value a, Value b) {
  const int bits = Format(a).unit_bits();
  return (a * std::ldexp(1.0, bits / 2)) * (b * std::ldexp(1.0, bits - bits / 2));
}

Value subnormal_of(Value units) {
  const Format format(units);
  const Value raised = units + std::ldexp(1.0, format.fraction_bits);
  return with_top_word(raised, top_word(raised) - top_word_of_power(format, format.fraction_bits));
}

Value is_tiny(Value x) { return magnitude_below(x, 64 - Format(x).bias); }

Value gradual_add(Value a, Value b) {
  if (!is_float(a.type())) return a + b;
  return choose(
      is_tiny(a) && is_tiny(b),
      [&] { return scale(to_units(a) + to_units(b), constant(Type::I32, -Format(a).unit_bits())); },
      [&] { return a + b; });
}

}  // namespace anygpu::math
