
#include "lang/opaque.h"
#include "lang/trace.h"
#include "math/bits.h"

namespace anygpu::math {
namespace {

Value widen(Value x) {
  const Value tiny = convert(bitcast(abs(x), Type::U32), Type::F64) * 0x1p-149;
  return select(magnitude_below(x, -126), negate_if(sign_bit(x), tiny), convert(x, Type::F64));
}

Value narrow(Value x) {
  const Value tiny = bitcast(convert(native_round(abs(x) * 0x1p149), Type::U32), Type::F32);
  return select(magnitude_below(x, -126), negate_if(sign_bit(x), tiny), convert(x, Type::F32));
}

Value truncate(Value x, Type type) {
  if (type == Type::U32) return convert(truncate(x, Type::I64), type);
  if (type == Type::U64) return select(x >= 0x1p63, convert(x, type), convert(truncate(x, Type::I64), type));
  const int digits = is_long(type) ? 63 : 31;
  return select(magnitude_below(x, digits), convert(x, type), from_bits(type, uint64_t{1} << digits));
}

}  // namespace

Value cast(Value x, Type type) {
  if (x.is_literal() || x.type() == type) return typed(x, type);
  if (type == Type::Bool) return !is_zero(x);
  if (is_complex(type)) return complex(cast(real(x), real_type(type)), cast(imag(x), real_type(type)));
  if (is_complex(x.type())) return cast(real(x), type);
  if (!is_float(x.type())) return is_float(type) ? opaque(convert(x, type)) : convert(x, type);
  if (is_integer(type)) return opaque(truncate(x, type));
  return opaque(type == Type::F64 ? widen(x) : narrow(x));
}

Value cast(Value x, DType dtype) {
  const bool through_long = dtype == DType::U8 && is_float(real_type(x.type()));
  return cast(through_long ? cast(x, Type::I64) : x, value_type(dtype));
}

Value in_double(Value (*function)(Value, Value), Value a, Value b) {
  if (!target().has(kFloat64)) return function(a, b);
  const Type wide = is_complex(a.type()) ? Type::C128 : Type::F64;
  return cast(function(cast(a, wide), cast(b, wide)), a.type());
}

}  // namespace anygpu::math
