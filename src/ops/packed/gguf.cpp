#include "ops/packed/fields.h"

// GGUF's block types. Each function gives element `i` of a block. Where a product is exact, `fma` rounds as
// the format's own product and sum do.
namespace anygpu::ops {
namespace {

using Block = const GgufBlock&;

// 32 codes of four bits from byte `start` on, the low halves first.
Value low_four(Block block, uint32_t start, Value i) { return block.nibble(start + i % 16, i / 16); }
// Their fifth bits come before them.
Value five(Block block, uint32_t start, Value i) {
  return low_four(block, start + 4, i) | block.bits(start + i / 8, i % 8, 1) << 4;
}

Value q4_0(Block block, Value i) { return block.half(0) * number(low_four(block, 2, i), 8); }
Value q4_1(Block block, Value i) { return fma(block.half(0), number(low_four(block, 4, i)), block.half(2)); }
Value q5_0(Block block, Value i) { return block.half(0) * number(five(block, 2, i), 16); }
Value q5_1(Block block, Value i) { return fma(block.half(0), number(five(block, 4, i)), block.half(2)); }
Value q8_0(Block block, Value i) { return block.half(0) * block.signed_byte(2 + i); }
Value mxfp4_block(Block block, Value i) { return mxfp4(low_four(block, 1, i), block.byte(0)); }

// The K types have 256 elements, in runs of 16 or 32 with a small scale each.

// 64 bytes from `start` on. Each half holds four runs of 32.
Value two_bits(Block block, uint32_t start, Value i) {
  return block.bits(start + i / 128 * 32 + i % 32, i / 32 % 4, 2);
}

Value q2_k(Block block, Value i) {
  const Value scale = block.half(80) * number(block.nibble(i / 16, 0)),
              least = block.half(82) * number(block.nibble(i / 16, 1));
  return fma(scale, number(two_bits(block, 16, i)), -least);
}

Value q3_k(Block block, Value i) {
  const Value run = i / 16,
              scale = block.nibble(96 + run % 8, run / 8) | block.bits(104 + run % 4, run / 4, 2) << 4;
  const Value code = two_bits(block, 32, i) | block.bits(i % 32, i / 32, 1) << 2;
  return block.half(108) * number(scale, 32) * number(code, 4);
}

// Twelve bytes hold a scale and a minimum of six bits for each run of 32.
Value scaled_in_six_bits(Block block, Value i, Value code) {
  const Value place = 4 + i / 32 % 4, is_late = simplified(i / 128) != 0;
  const auto six_bits = [&](uint32_t which) {
    const Value early = block.byte(place + 4 * which);
    return number(select(is_late, block.nibble(place + 8, which) | early >> 6 << 4, early & 63));
  };
  return fma(block.half(0) * six_bits(0), number(code), -(block.half(2) * six_bits(1)));
}

Value four_bits(Block block, uint32_t start, Value i) {
  return block.nibble(start + i / 64 * 32 + i % 32, i / 32 % 2);
}

Value q4_k(Block block, Value i) { return scaled_in_six_bits(block, i, four_bits(block, 16, i)); }
Value q5_k(Block block, Value i) {
  return scaled_in_six_bits(block, i, four_bits(block, 48, i) | block.bits(16 + i % 32, i / 32, 1) << 4);
}

Value q6_k(Block block, Value i) {
  const Value code = block.nibble(i / 128 * 64 + i % 64, i / 64 % 2) | two_bits(block, 128, i) << 4;
  return block.half(208) * block.signed_byte(192 + i / 16) * number(code, 32);
}

// The sixteen levels of the IQ4 types, four signed bytes to a word.
Value level(Value code) {
  const auto word = [](int a, int b, int c, int d) {
    return u32((a & 255) | (b & 255) << 8 | (c & 255) << 16 | static_cast<uint32_t>(d) << 24);
  };
  const Value is_odd = (code & 4) != 0;
  const Value chosen = select(code < 8, select(is_odd, word(-49, -35, -22, -10), word(-127, -104, -83, -65)),
                              select(is_odd, word(53, 69, 89, 113), word(1, 13, 25, 38)));
  return number((chosen >> (code & 3) * 8 & 255) ^ 128, 128);
}

Value iq4_nl(Block block, Value i) { return block.half(0) * level(low_four(block, 2, i)); }

Value iq4_xs(Block block, Value i) {
  const Value run = i / 32, scale = block.nibble(4 + run / 2, run % 2) | block.bits(2 + run / 4, run % 4, 2)
                                                                             << 4;
  return block.half(0) * number(scale, 32) * level(block.nibble(8 + run * 16 + i % 16, i / 16 % 2));
}

constexpr std::array kTypes = {
    GgufType{.name = "Q4_0", .elements = 32, .bytes = 18, .element = q4_0},
    GgufType{.name = "Q4_1", .elements = 32, .bytes = 20, .element = q4_1},
    GgufType{.name = "Q5_0", .elements = 32, .bytes = 22, .element = q5_0},
    GgufType{.name = "Q5_1", .elements = 32, .bytes = 24, .element = q5_1},
    GgufType{.name = "Q8_0", .elements = 32, .bytes = 34, .element = q8_0},
    GgufType{.name = "Q2_K", .elements = 256, .bytes = 84, .element = q2_k},
    GgufType{.name = "Q3_K", .elements = 256, .bytes = 110, .element = q3_k},
    GgufType{.name = "Q4_K", .elements = 256, .bytes = 144, .element = q4_k},
    GgufType{.name = "Q5_K", .elements = 256, .bytes = 176, .element = q5_k},
    GgufType{.name = "Q6_K", .elements = 256, .bytes = 210, .element = q6_k},
    GgufType{.name = "IQ4_NL", .elements = 32, .bytes = 18, .element = iq4_nl},
    GgufType{.name = "IQ4_XS", .elements = 256, .bytes = 136, .element = iq4_xs},
    GgufType{.name = "MXFP4", .elements = 32, .bytes = 17, .element = mxfp4_block},
};

}  // namespace

std::span<const GgufType> gguf_types() { return kTypes; }

}  // namespace anygpu::ops
