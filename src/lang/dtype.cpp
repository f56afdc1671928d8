#include "lang/dtype.h"

#include "lang/opaque.h"
#include "lang/trace.h"

namespace anygpu::lang {
namespace {

constexpr uint32_t kInfinity = 0x7f800000, kQuietNan = 0x7fc00000;
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

// Drops `count` bits, rounding to nearest even.
Value round_off(Value bits, int count) {
  return (bits + ((1U << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

Value from_half(Value word) {
  if (target().has(kFloat16)) return {Type::F32, emit(Op::FromHalf, Type::F32, word.node())};
  const Value magnitude = word & 0x7fff;
  const Value subnormal = bitcast(convert(magnitude, Type::F32) * 0x1p-24, Type::U32);
  const Value normal = (magnitude << 13) + select(magnitude >= 0x7c00, u32(2ULL * kHalfRebias), kHalfRebias);
  return bitcast(select(magnitude < 0x400, subnormal, normal) | ((word & 0x8000) << 16), Type::F32);
}

bool narrows_natively(DType dtype) {
  return (dtype == DType::F16 && target().has(kFloat16)) || (dtype == DType::BF16 && target().has(kBfloat16));
}

Value to_half(Value x) {
  const Value bits = bitcast(x, Type::U32), magnitude = bits & 0x7fffffff;
  const Value subnormal = convert(native_round(bitcast(magnitude, Type::F32) * 0x1p24), Type::U32);
  const Value normal = min(round_off(magnitude - kHalfRebias, 13), 0x7c00);
  const Value finite = select(magnitude < kHalfRebias + (1U << 23), subnormal, normal);
  return select(magnitude > kInfinity, 0x7e00, finite) | ((bits >> 16) & 0x8000);
}

Value to_bfloat(Value x) {
  const Value bits = bitcast(x, Type::U32);
  return select((bits & 0x7fffffff) > kInfinity, 0x7fc0, round_off(bits, 16));
}

// An 8-bit float with a sign. Its codes are compared without that sign.
struct Float8 {
  int fraction_bits;
  uint32_t bias, largest;
  uint32_t overflow;  // the code for values above the largest
  uint32_t nan;       // 0x80 in the formats that spend their negative zero on it

  Value decode(Value word) const {
    const Value code = word & 0x7f;
    const Value subnormal = bitcast(convert(code, Type::F32) * unit(), Type::U32);
    const Value normal = (code << (23 - fraction_bits)) + rebias();
    Value bits = select(code < (1U << fraction_bits), subnormal, normal);
    bits = select(nan == 0x80 ? (word & 0xff) == nan : code > largest, kQuietNan, bits);
    if (overflow != largest && overflow != nan) bits = select(code == overflow, kInfinity, bits);
    return bitcast(bits | ((word & 0x80) << 24), Type::F32);
  }

  Value encode(Value x) const {
    const Value bits = bitcast(x, Type::U32), magnitude = bits & 0x7fffffff, sign = (bits >> 24) & 0x80;
    const Value subnormal = convert(native_round(bitcast(magnitude, Type::F32) * (1 / unit())), Type::U32);
    const Value normal = round_off(magnitude - rebias(), 23 - fraction_bits);
    const Value code = select(magnitude < rebias() + (1U << 23), subnormal,
                              select(magnitude > kInfinity, nan, select(normal > largest, overflow, normal)));
    return nan == 0x80 ? select(code == 0, 0, code | sign) : code | sign;
  }

  double unit() const { return std::ldexp(1.0, 1 - static_cast<int>(bias) - fraction_bits); }
  uint32_t rebias() const { return (127 - bias) << 23; }
};

Float8 float8(DType dtype) {
  switch (dtype) {
    case DType::E4M3: return {3, 7, 0x7e, 0x7f, 0x7f};
    case DType::E4M3Saturating: return {3, 7, 0x7e, 0x7e, 0x7f};
    case DType::E4M3Fnuz: return {3, 8, 0x7f, 0x80, 0x80};
    case DType::E5M2: return {2, 15, 0x7b, 0x7c, 0x7f};
    default: return {2, 16, 0x7f, 0x80, 0x80};
  }
}

// E8M0 is a float32's exponent alone. Code 0 stands for 2^-127, and ties round away from it.
Value from_exponent(Value word) {
  const Value code = word & 0xff;
  return bitcast(select(code == 0 || code == 0xff, u32(1 << 22), 0) | (code << 23), Type::F32);
}

Value to_exponent(Value x) {
  const Value magnitude = bitcast(x, Type::U32) & 0x7fffffff;
  return select(magnitude == (1 << 22), 0, min((magnitude + (1 << 22)) >> 23, 0xff));
}

}  // namespace

Value decode(DType dtype, const Values& words) {
  const Value word = words[0];
  if (is_float8(dtype)) return dtype == DType::E8M0 ? from_exponent(word) : float8(dtype).decode(word);
  switch (dtype) {
    case DType::Bool: return (word & 0xff) != 0;
    case DType::U8: return bitcast(word & 0xff, Type::I32);
    case DType::I8: return bitcast(word << 24, Type::I32) >> 24;
    case DType::U16: return bitcast(word & 0xffff, Type::I32);
    case DType::I16: return bitcast(word << 16, Type::I32) >> 16;
    case DType::F16: return from_half(word);
    case DType::BF16: return bitcast(word << 16, Type::F32);
    case DType::C32: return complex(from_half(word), from_half(word >> 16));
    case DType::C64: return complex(bitcast(word, Type::F32), bitcast(words[1], Type::F32));
    case DType::C128: return complex(join(Type::F64, word, words[1]), join(Type::F64, words[2], words[3]));
    default:
      return size_of(dtype) == 8 ? join(value_type(dtype), word, words[1]) : bitcast(word, value_type(dtype));
  }
}

Value encode_pair(DType dtype, Value first, Value second) {
  if (!narrows_natively(dtype)) return encode(dtype, first)[0] | (encode(dtype, second)[0] << 16);
  const NodeId word = emit(dtype == DType::F16 ? Op::ToHalves : Op::ToBfloats, Type::U32,
                           typed(first, Type::F32).node(), typed(second, Type::F32).node());
  return opaque({Type::U32, word});
}

Value encode_pair_roughly(DType dtype, Value first, Value second) {
  if (dtype != DType::BF16 || narrows_natively(dtype)) return encode_pair(dtype, first, second);
  // Adding half a unit makes cutting off round.
  const auto raised = [](Value x) {
    return bitcast(fma(bitcast(bitcast(x, Type::U32) & 0xff800000U, Type::F32), 0x1p-8, x), Type::U32);
  };
  return (raised(first) >> 16) | (raised(second) & 0xffff0000U);
}

Value add_dot(DType dtype, Value left, Value right, Value sum) {
  if (target().has(dots_of(dtype))) {
    const Op op = dtype == DType::F16 ? Op::DotHalves : Op::DotBfloats;
    return {Type::F32, emit(op, Type::F32, left.node(), right.node(), sum.node())};
  }
  for (const int shift : {0, 16})
    sum = fma(decode(dtype, {left >> shift}), decode(dtype, {right >> shift}), sum);
  return sum;
}

Values encode(DType dtype, Value x) {
  x = typed(x, value_type(dtype));
  if (narrows_natively(dtype)) return {encode_pair(dtype, x, 0)};
  if (is_float8(dtype)) return {dtype == DType::E8M0 ? to_exponent(x) : float8(dtype).encode(x)};
  switch (dtype) {
    case DType::Bool: return {convert(x, Type::U32)};
    case DType::U8:
    case DType::I8: return {bitcast(x, Type::U32) & 0xff};
    case DType::U16:
    case DType::I16: return {bitcast(x, Type::U32) & 0xffff};
    case DType::F16: return {to_half(x)};
    case DType::BF16: return {to_bfloat(x)};
    case DType::C32: return {encode_pair(DType::F16, real(x), imag(x))};
    case DType::C64: return {bitcast(real(x), Type::U32), bitcast(imag(x), Type::U32)};
    case DType::C128: return {low(real(x)), high(real(x)), low(imag(x)), high(imag(x))};
    default: return size_of(dtype) == 8 ? Values{low(x), high(x)} : Values{bitcast(x, Type::U32)};
  }
}

Value round_to(DType dtype, Value x) {
  return dtype == storage_type(value_type(dtype)) ? x : decode(dtype, encode(dtype, x));
}

}  // namespace anygpu::lang
