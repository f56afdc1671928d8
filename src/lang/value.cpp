#include "lang/value.h"

#include "lang/int64.h"
#include "lang/trace.h"

namespace anygpu::lang {
namespace {

bool is_emulated(Type type) { return is_long(type) && !target().has(kInt64); }

Value unary(Op op, Value x) { return {x.type(), emit(op, x.type(), x.node())}; }

Value binary(Op op, Value a, Value b) {
  unify(a, b);
  if (is_emulated(a.type())) return int64::binary(op, a, b);
  if (is_complex(a.type())) return complex(binary(op, real(a), real(b)), binary(op, imag(a), imag(b)));
  return {a.type(), emit(op, a.type(), a.node(), b.node())};
}

Value compare(Op op, Value a, Value b) {
  unify(a, b);
  if (is_complex(a.type())) return compare(op, real(a), real(b)) && compare(op, imag(a), imag(b));
  if (a.type() == Type::Bool) return compare(op, convert(a, Type::U32), convert(b, Type::U32));
  if (is_emulated(a.type())) return int64::compare(op, a, b);
  return {Type::Bool, emit(op, Type::Bool, a.node(), b.node())};
}

Value shift(Op op, Value x, Value count) {
  if (count.is_literal() && count.literal() == 0) return x;
  count = convert(count, Type::U32);
  if (is_emulated(x.type())) return int64::shift(op, x, count);
  return {x.type(), emit(op, x.type(), x.node(), count.node())};
}

// Drivers disagree on negative operands, so only magnitudes reach them.
Value divide_signed(Op op, Value a, Value b) {
  const Type bits = unsigned_type(a.type());
  const auto magnitude = [&](Value x) { return convert(select(x < 0, -x, x), bits); };
  const Value result = convert(binary(op, magnitude(a), magnitude(b)), a.type());
  return select(op == Op::Div ? (a ^ b) < 0 : a < 0, -result, result);
}

Value quotient(Op op, Value a, Value b) {
  unify(a, b);
  return is_signed(a.type()) ? divide_signed(op, a, b) : binary(op, a, b);
}

}  // namespace

Value from_bits(Type type, uint64_t bits) {
  if (is_emulated(type)) return join(type, u32(bits), u32(bits >> 32));
  return {type, emit({.op = Op::Constant, .type = type, .literal = bits & all_bits(type)})};
}

Value constant(Type type, double number) {
  switch (type) {
    case Type::Void: throw std::logic_error("two literals have no type");
    case Type::Bool: return from_bits(type, number != 0 ? 1 : 0);
    case Type::F32: return from_bits(type, std::bit_cast<uint32_t>(static_cast<float>(number)));
    case Type::F64: return from_bits(type, std::bit_cast<uint64_t>(number));
    case Type::C64:
    case Type::C128: return complex(constant(real_type(type), number), 0);
    default: return from_bits(type, static_cast<int64_t>(number));
  }
}

Value typed(Value x, Type type) {
  if (x.is_literal()) return constant(type, x.literal());
  if (x.type() != type) throw std::logic_error("a kernel mixes types without a conversion");
  return x;
}

void unify(Value& a, Value& b) {
  a = typed(a, a.is_literal() ? b.type() : a.type());
  b = typed(b, a.type());
}

std::vector<Type> part_types(Type type) {
  if (is_complex(type)) return {real_type(type), real_type(type)};
  if (is_emulated(type)) return {Type::U32, Type::U32};
  return {type};
}

Values parts(Value x) {
  Values result;
  for (const Type type : part_types(x.type()))
    result.emplace_back(type, x.node(static_cast<int>(result.size())));
  return result;
}

Value from_parts(Type type, const Values& parts) {
  return {type, parts[0].node(), parts.size() > 1 ? parts[1].node() : kNoNode};
}

Value complex(Value real, Value imag) {
  unify(real, imag);
  return {real.type() == Type::F32 ? Type::C64 : Type::C128, real.node(), imag.node()};
}

Value real(Value z) { return is_complex(z.type()) ? Value(real_type(z.type()), z.node(0)) : z; }
Value imag(Value z) { return is_complex(z.type()) ? Value(real_type(z.type()), z.node(1)) : like(z, 0); }

Value join(Type type, Value low, Value high) {
  const NodeId first = typed(low, Type::U32).node(), second = typed(high, Type::U32).node();
  return is_emulated(type) ? Value(type, first, second) : Value(type, emit(Op::Join, type, first, second));
}

Value low(Value x) {
  return {Type::U32, is_emulated(x.type()) ? x.node(0) : emit(Op::Low, Type::U32, x.node())};
}
Value high(Value x) {
  return {Type::U32, is_emulated(x.type()) ? x.node(1) : emit(Op::High, Type::U32, x.node())};
}

Value bitcast(Value x, Type type) {
  if (x.type() == type) return x;
  if (is_emulated(type) || is_emulated(x.type())) return join(type, low(x), high(x));
  return {type, emit(Op::Bitcast, type, x.node())};
}

Value convert(Value x, Type type) {
  const Type from = x.type();
  if (x.is_literal() || from == type) return typed(x, type);
  if (is_complex(type)) return complex(convert(real(x), real_type(type)), convert(imag(x), real_type(type)));
  if (type == Type::Bool) return x != 0;
  if (is_complex(from)) return convert(real(x), type);
  if (from == Type::Bool) return select(x, constant(type, 1), 0);
  if (is_integer(from) && is_integer(type)) {
    if (is_long(from) == is_long(type)) return bitcast(x, type);
    if (is_long(from)) return bitcast(low(x), type);
    return join(type, bitcast(x, Type::U32), is_signed(from) ? bitcast(x >> 31, Type::U32) : 0);
  }
  if (is_emulated(from)) return int64::to_float(x, type);
  if (is_emulated(type)) return int64::from_float(x, type);
  return {type, emit(Op::Convert, type, x.node())};
}

Value operator+(Value a, Value b) {
  unify(a, b);
  return binary(a.type() == Type::Bool ? Op::Or : Op::Add, a, b);
}

Value operator-(Value a, Value b) { return binary(Op::Sub, a, b); }

Value operator*(Value a, Value b) {
  if (is_complex(b.type()) && !is_complex(a.type())) std::swap(a, b);
  if (is_complex(a.type())) {
    if (!is_complex(b.type())) return complex(real(a) * b, imag(a) * b);
    return complex(real(a) * real(b) - imag(a) * imag(b), real(a) * imag(b) + imag(a) * real(b));
  }
  unify(a, b);
  return binary(a.type() == Type::Bool ? Op::And : Op::Mul, a, b);
}

Value operator-(Value x) {
  switch (x.type()) {
    case Type::Void: return -x.literal();
    case Type::F32: return bitcast(bitcast(x, Type::U32) ^ 0x80000000U, Type::F32);
    case Type::F64: return join(Type::F64, low(x), high(x) ^ 0x80000000U);
    case Type::C64:
    case Type::C128: return complex(-real(x), -imag(x));
    default: return 0 - x;
  }
}

Value operator/(Value a, Value b) { return quotient(Op::Div, a, b); }
Value operator%(Value a, Value b) { return quotient(Op::Rem, a, b); }

Value mul_high(Value a, Value b) {
  unify(a, b);
  // SPIRV-Cross makes a call of an unoptimised function of the instruction.
  if (target().tuning.through_metal && target().has(kInt64))
    return high(convert(a, Type::U64) * convert(b, Type::U64));
  return binary(Op::MulHigh, a, b);
}

Value fma(Value a, Value b, Value c) {
  const Type type = a.is_literal() ? b.type() : a.type();
  if (!is_float(type)) return a * b + c;
  return {type, emit(Op::Fma, type, typed(a, type).node(), typed(b, type).node(), typed(c, type).node())};
}

Value operator&(Value a, Value b) { return binary(Op::And, a, b); }
Value operator|(Value a, Value b) { return binary(Op::Or, a, b); }
Value operator^(Value a, Value b) { return binary(Op::Xor, a, b); }
Value operator~(Value x) {
  return is_emulated(x.type()) ? join(x.type(), ~low(x), ~high(x)) : unary(Op::Not, x);
}
Value operator<<(Value x, Value count) { return shift(Op::Shl, x, count); }
Value operator>>(Value x, Value count) { return shift(Op::Shr, x, count); }

Value operator==(Value a, Value b) { return compare(Op::Equal, a, b); }
Value operator<(Value a, Value b) { return compare(Op::Less, a, b); }
Value operator<=(Value a, Value b) { return compare(Op::LessEqual, a, b); }

Value min(Value a, Value b) { return binary(a.type() == Type::Bool ? Op::And : Op::Min, a, b); }
Value max(Value a, Value b) { return binary(a.type() == Type::Bool ? Op::Or : Op::Max, a, b); }

Value select(Value condition, Value a, Value b) {
  unify(a, b);
  Values chosen = parts(a);
  const Values others = parts(b);
  for (size_t i = 0; i < chosen.size(); ++i) {
    const Type type = chosen[i].type();
    chosen[i] = {type, emit(Op::Select, type, typed(condition, Type::Bool).node(), chosen[i].node(),
                            others[i].node())};
  }
  return from_parts(a.type(), chosen);
}

// Lavapipe leaves a float64 above 2^24 unrounded, so those round by an addition that drops their fraction.
Value native_round(Value x) {
  if (x.type() != Type::F64) return unary(Op::RoundEven, x);
  const Value large = select(x < 0, like(x, -0x1p52), 0x1p52);
  return select(x > -0x1p52 && x < 0x1p52, (x + large) - large, x);
}

Value native_floor(Value x) {
  if (x.type() != Type::F64) return unary(Op::Floor, x);
  const Value nearest = native_round(x);
  return select(nearest > x, nearest - 1, nearest);
}

Value native_trunc(Value x) {
  if (x.type() != Type::F64) return unary(Op::Trunc, x);
  const Value whole = native_floor(select(x < 0, -x, x));
  return select(x < 0, -whole, whole);
}

Value native_rsqrt(Value x) { return unary(Op::InverseSqrt, x); }
Value native_exp2(Value x) { return unary(Op::Exp2, x); }

}  // namespace anygpu::lang
