#pragma once

#include "lang/value.h"

namespace anygpu::lang {

// How an element is stored.
// clang-format off
enum class DType : uint8_t {
  Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, C32, C64, C128,
  // The 8-bit floats. PyTorch's E4M3 overflows to NaN in some releases, and saturates in others.
  E4M3, E4M3Saturating, E4M3Fnuz, E5M2, E5M2Fnuz, E8M0,
};
// clang-format on

constexpr bool is_float8(DType dtype) { return dtype >= DType::E4M3; }

constexpr uint32_t size_of(DType dtype) {
  constexpr std::array<uint8_t, 16> kSizes = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 4, 8, 16};
  return is_float8(dtype) ? 1 : kSizes[static_cast<size_t>(dtype)];
}

// What an element is computed in: narrow types widen to 32 bits.
constexpr Type value_type(DType dtype) {
  using enum Type;
  constexpr std::array kTypes = {Bool, I32, I32, I32, I32, U32, I32, U64,
                                 I64,  F32, F32, F32, F64, C64, C64, C128};
  return is_float8(dtype) ? F32 : kTypes[static_cast<size_t>(dtype)];
}

// The dtype that holds any value of a type.
constexpr DType storage_type(Type type) {
  using enum DType;
  constexpr std::array kDTypes = {Bool, Bool, I32, U32, I64, U64, F32, F64, C64, C128};
  return kDTypes[static_cast<size_t>(type)];
}

// An element's bits, as words. One of under 32 bits is in the low bits: decode ignores the others,
// and encode clears them. Integers wrap, and floats round to nearest even.
Value decode(DType dtype, const Values& words);
Values encode(DType dtype, Value x);
// Two elements of 16 bits, as one word.
Value encode_pair(DType dtype, Value first, Value second);
// Likewise, but a tie may round away from zero, which is a third of the work for bfloat16.
Value encode_pair_roughly(DType dtype, Value first, Value second);

// `sum` and the two products of such words' elements, added in an order of the GPU's choosing.
Value add_dot(DType dtype, Value left, Value right, Value sum);
constexpr Feature dots_of(DType dtype) { return dtype == DType::F16 ? kHalfDots : kBfloatDots; }

// `x` as it would be after a trip through memory.
Value round_to(DType dtype, Value x);

}  // namespace anygpu::lang
