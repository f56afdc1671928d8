#include "kernels/reducer.h"

#include "math/elementary.h"
#include "math/soft_double.h"

// Extremes fold integer keys, so that NaN and subnormals survive any GPU. A minimum complements its keys.
namespace anygpu::kernels {
namespace {

using Kind = Reducer::Kind;

Type key_type(Type type) {
  if (is_integer(type)) return type;
  return is_wide(type) ? Type::I64 : Type::I32;
}

Value lowest(Type type) {
  return from_bits(type, is_signed(type) ? uint64_t{1} << (8 * size_of(type) - 1) : 0);
}

// Between a float's bits and an integer in the same order, -0 below +0. It is its own inverse.
Value flip_negative(Value bits) {
  return bits ^ ((bits >> (8 * size_of(bits.type()) - 1)) & ~lowest(bits.type()));
}

Value directed(Value key, Value x, bool minimum) {
  return select(math::is_nan(x), ~lowest(key.type()), minimum ? ~key : key);
}

Value to_key(Value x, bool minimum) {
  const Type type = key_type(x.type());
  return directed(is_float(x.type()) ? flip_negative(bitcast(x, type)) : convert(x, type), x, minimum);
}

Value from_key(Value key, Type type, bool minimum) {
  if (minimum) key = ~key;
  return is_float(type) ? bitcast(flip_negative(key), type) : convert(key, type);
}

bool has_position(Kind kind) { return kind == Kind::ArgMax || kind == Kind::ArgMin; }

// A product of floats is a mantissa and an exponent. Then no part of it overflows, to spoil a zero that comes
// before it, or a whole that is in range.
bool has_exponent(const Reducer& reducer) {
  return reducer.kind == Kind::Product && is_float(real_type(reducer.type));
}

bool is_soft(const Reducer& reducer) { return reducer.kind == Kind::WideSum && reducer.type == Type::I64; }

Value clamp(Value x, int limit) { return max(min(x, limit), -limit); }

Value exponent_of(Value x) {
  const math::Format format(x);
  const Value top = is_wide(x.type()) ? high(x) : bitcast(x, Type::U32);
  return bitcast((top & format.top_infinity) >> format.top_fraction_bits, Type::I32) - format.bias;
}

// Zero, infinity and NaN stay what they are, whatever their exponent becomes.
Values normalized(Value x, Value exponent) {
  const Value larger =
      is_complex(x.type()) ? max(exponent_of(real(x)), exponent_of(imag(x))) : exponent_of(x);
  const Value shift = clamp(larger, math::Format(x).bias - 1);
  return {x * math::power_of_two(-shift, real_type(x.type())), clamp(exponent + shift, 1 << 29)};
}

Value with_exponent(Value mantissa, Value exponent) {
  Values scaled = parts(mantissa);
  for (Value& part : scaled) part = math::scale(part, clamp(exponent, 2 * (math::Format(part).bias - 1)));
  return from_parts(mantissa.type(), scaled);
}

}  // namespace

SmallVector<Type, 4> Reducer::state_types() const {
  if (has_position(kind)) return {key_type(type), Type::U32, type};
  if (has_exponent(*this)) return {type, Type::I32};
  if (is_idempotent()) return {kind == Kind::MinMax ? 2U : 1U, key_type(type)};
  return {count, type};
}

Values Reducer::identity() const {
  if (has_position(kind)) return {lowest(key_type(type)), u32(UINT32_MAX), constant(type, 0)};
  if (kind == Kind::LogSumExp) return {constant(type, -INFINITY)};
  if (has_exponent(*this)) return {constant(type, 1), constant(Type::I32, 0)};
  return Values(state_types().size(),
                is_idempotent() ? lowest(key_type(type)) : constant(type, kind == Kind::Product ? 1 : 0));
}

Values Reducer::lift(const Values& element) const {
  if (is_soft(*this)) return {math::soft_double::from_float(element[0])};
  if (kind == Kind::WideSum) return {math::cast(element[0], type)};
  const Value x = typed(element[0], type);
  if (has_exponent(*this)) return normalized(x, constant(Type::I32, 0));
  switch (kind) {
    case Kind::Sum:
    case Kind::Xor:
    case Kind::LogSumExp:
    case Kind::Product: return element;
    case Kind::Max:
    case Kind::Min: return {to_key(x, kind == Kind::Min)};
    case Kind::MinMax: return {to_key(x, true), to_key(element.back(), false)};
    default:
      return {directed(convert(math::order_key(x), key_type(type)), x, kind == Kind::ArgMin), element.at(1),
              x};
  }
}

Values Reducer::combine(const Values& a, const Values& b) const {
  Values state;
  if (has_position(kind)) {
    const Value second = b[0] > a[0] || (b[0] == a[0] && b[1] < a[1]);
    return {max(a[0], b[0]), select(second, b[1], a[1]), select(second, b[2], a[2])};
  }
  if (has_exponent(*this)) return normalized(a[0] * b[0], a[1] + b[1]);
  if (kind == Kind::WideSum) return {is_soft(*this) ? math::soft_double::add(a[0], b[0]) : a[0] + b[0]};
  if (kind == Kind::Xor) return {a[0] ^ b[0]};
  if (kind == Kind::LogSumExp) return {math::logaddexp(a[0], b[0])};
  for (size_t i = 0; i < a.size(); ++i) {
    if (is_idempotent()) {
      state.push_back(max(a[i], b[i]));
    } else {
      state.push_back(kind == Kind::Sum ? a[i] + b[i] : a[i] * b[i]);
    }
  }
  return state;
}

Values Reducer::result(const Values& state) const {
  if (has_exponent(*this)) return {with_exponent(state[0], state[1])};
  switch (kind) {
    case Kind::Sum:
    case Kind::Xor:
    case Kind::LogSumExp:
    case Kind::Product: return state;
    case Kind::WideSum:
      return {is_soft(*this) ? math::soft_double::to_float(state[0]) : math::cast(state[0], Type::F32)};
    case Kind::Max:
    case Kind::Min: return {from_key(state[0], type, kind == Kind::Min)};
    case Kind::MinMax: return {from_key(state[0], type, true), from_key(state[1], type, false)};
    default: return {state[2], state[1]};
  }
}

}  // namespace anygpu::kernels
