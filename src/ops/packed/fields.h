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

// code - zero, for a code of up to 23 bits. It goes straight into a float's fraction, which is quicker than a
// conversion.
inline Value number(Value code, int zero = 0) {
  return bitcast(code | 0x4b000000U, Type::F32) - (0x1p23 + zero);
}

// Bytes that are loaded as words.
struct StoredBytes {
  // A word that has the byte at `place`, and by how many bits that is shifted there. A decoder that is
  // `in_a_run` is called for the neighbours too.
  std::pair<Value, Value> locate(Value place, bool in_a_run) const;

  Stored words;  // from a multiple of 16 bytes on
  Input skew;    // from there to the first byte, unless that is 0
  Input last;    // of the vectors of four words
};

// One block of a GGUF tensor.
class GgufBlock {
 public:
  GgufBlock(StoredBytes bytes, Value first, bool in_a_run)
      : bytes_(bytes), first_(first), in_a_run_(in_a_run) {}

  // Field `number` of a byte. The bytes of a word share the first shift.
  Value bits(Value place, Value number, int count) const {
    const auto [word, shift] = bytes_.locate(first_ + place, in_a_run_);
    return word >> simplified(number * u32(count)) >> shift & ((1U << count) - 1);
  }
  Value byte(Value place) const { return bits(place, 0, 8); }
  Value nibble(Value place, Value number) const { return bits(place, number, 4); }
  Value signed_byte(Value place) const { return ops::number(byte(place) ^ 128, 128); }
  Value half(uint32_t place) const { return decode(DType::F16, {byte(place) | byte(place + 1) << 8}); }

 private:
  StoredBytes bytes_;
  Value first_;
  bool in_a_run_;
};

struct GgufType {
  const char* name;
  uint32_t elements, bytes;  // of a block
  Value (*element)(const GgufBlock& block, Value i);
};

std::span<const GgufType> gguf_types();

}  // namespace anygpu::ops
