#include "lang/int64.h"

#include "lang/control.h"

namespace anygpu::lang::int64 {
namespace {

constexpr double kWord = 0x1p32;

// The high word, signed if the value is.
Value top(Value x) { return bitcast(high(x), is_signed(x.type()) ? Type::I32 : Type::U32); }

Value long_division(Op op, Value a, Value b) {
  Variable quotient(a), remainder(like(a, 0));
  loop(64, [&](Value) {
    const Value widened = (remainder << 1) | (quotient >> 63);
    const Value fits = widened >= b || high(remainder) >= 0x80000000U;
    remainder = select(fits, widened - b, widened);
    quotient = (quotient << 1) | convert(fits, a.type());
  });
  return op == Op::Div ? quotient : remainder;
}

}  // namespace

Value binary(Op op, Value a, Value b) {
  const Type type = a.type();
  const Value a0 = low(a), a1 = high(a), b0 = low(b), b1 = high(b);
  switch (op) {
    case Op::Add: return join(type, a0 + b0, a1 + b1 + convert(a0 + b0 < a0, Type::U32));
    case Op::Sub: return join(type, a0 - b0, a1 - b1 - convert(a0 < b0, Type::U32));
    case Op::Mul: return join(type, a0 * b0, mul_high(a0, b0) + a0 * b1 + a1 * b0);
    case Op::And: return join(type, a0 & b0, a1 & b1);
    case Op::Or: return join(type, a0 | b0, a1 | b1);
    case Op::Xor: return join(type, a0 ^ b0, a1 ^ b1);
    case Op::Min: return select(a < b, a, b);
    case Op::Max: return select(a < b, b, a);
    case Op::Div:
    case Op::Rem: return long_division(op, a, b);
    default: throw std::logic_error("not an operation on 64-bit integers");
  }
}

Value compare(Op op, Value a, Value b) {
  const Value same_top = high(a) == high(b);
  if (op == Op::Equal) return same_top && low(a) == low(b);
  return select(same_top, op == Op::Less ? low(a) < low(b) : low(a) <= low(b), top(a) < top(b));
}

Value shift(Op op, Value x, Value count) {
  const Value within = count & 31, crosses = count >= 32;
  // The bits that change words move in two steps, since a shift by 32 is undefined.
  if (op == Op::Shl) {
    const Value bottom = low(x) << within;
    const Value upper = (high(x) << within) | (low(x) >> 1 >> (31 - within));
    return join(x.type(), select(crosses, 0, bottom), select(crosses, bottom, upper));
  }
  const Value upper = bitcast(top(x) >> within, Type::U32);
  const Value bottom = (low(x) >> within) | (high(x) << 1 << (31 - within));
  const Value fill = bitcast(top(x) >> 31 >> 1, Type::U32);
  return join(x.type(), select(crosses, upper, bottom), select(crosses, fill, upper));
}

Value to_float(Value x, Type type) {
  if (type == Type::F64) return convert(top(x), type) * kWord + convert(low(x), type);
  // Shift the magnitude into one word and keep a sticky bit, so that it is rounded only once.
  const Value negative = x < 0, magnitude = bitcast(select(negative, -x, x), Type::U64);
  const Value length = (bitcast(convert(high(magnitude), type), Type::U32) >> 23) - 126;
  const Value dropped = select(high(magnitude) == 0, 0, min(length, 32));
  const Value kept = magnitude >> dropped;
  const Value word = low(kept) | convert((kept << dropped) != magnitude, Type::U32);
  const Value result = convert(word, type) * bitcast((dropped + 127) << 23, type);
  return select(negative, -result, result);
}

Value from_float(Value x, Type type) {
  const Value negative = x < 0, magnitude = native_trunc(select(negative, -x, x));
  const Value upper = native_floor(magnitude * (1 / kWord));
  const Value result = join(type, convert(magnitude - upper * kWord, Type::U32), convert(upper, Type::U32));
  return select(negative, -result, result);
}

}  // namespace anygpu::lang::int64
