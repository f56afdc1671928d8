#pragma once

#include "lang/indices.h"
#include "ops/packed/packed.h"

// What the formats share.
namespace anygpu::ops {

// Neighbouring elements then share whatever follows from it.
inline Value simplified(Value index) { return split_index(index).whole(); }

// Field `number` of a word whose fields have `bits` bits, the lowest first.
inline Value field(Value word, Value number, int bits) {
  return bitcast(word, Type::U32) >> simplified(number * u32(bits)) & ((1U << bits) - 1);
}

// A float of a sign, two bits of exponent and one of fraction, times a power of two in E8M0.
inline Value mxfp4(Value code, Value exponent) {
  constexpr uint32_t kDoubledMagnitudes = 0xc8643210;
  const Value magnitude = convert(u32(kDoubledMagnitudes) >> (code & 7) * 4 & 15, Type::F32) * 0.5;
  return bitcast(bitcast(magnitude, Type::U32) | (code & 8) << 28, Type::F32) *
         decode(DType::E8M0, {bitcast(exponent, Type::U32)});
}

// One block of a GGUF tensor.
class GgufBlock {
 public:
  GgufBlock(Stored bytes, Value first) : bytes_(bytes), first_(first) {}

  Value byte(Value place) const { return bitcast(bytes_[first_ + place], Type::U32); }
  Value bits(Value place, Value number, int count) const { return field(byte(place), number, count); }
  Value nibble(Value place, Value number) const { return bits(place, number, 4); }
  Value signed_byte(Value place) const { return convert(decode(DType::I8, {byte(place)}), Type::F32); }
  Value half(uint32_t place) const { return decode(DType::F16, {byte(place) | byte(place + 1) << 8}); }

 private:
  Stored bytes_;
  Value first_;
};

struct GgufType {
  const char* name;
  uint32_t elements, bytes;  // of a block
  Value (*element)(const GgufBlock& block, Value i);
};

std::span<const GgufType> gguf_types();

}  // namespace anygpu::ops
