#pragma once

#include "lang/value.h"

namespace anygpu::lang {

// How an element is stored.
enum class DType : uint8_t {
  Bool,
  U8,
  I8,
  U16,
  I16,
  U32,
  I32,
  U64,
  I64,
  F16,
  BF16,
  F32,
  F64,
  C32,
  C64,
  C128
};

constexpr uint32_t size_of(DType dtype) {
  constexpr std::array<uint8_t, 16> kSizes = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 4, 8, 16};
  return kSizes[static_cast<size_t>(dtype)];
}

// What an element is computed in: narrow types widen to 32 bits.
constexpr Type value_type(DType dtype) {
  using enum Type;
  constexpr std::array kTypes = {Bool, I32, I32, I32, I32, U32, I32, U64,
                                 I64,  F32, F32, F32, F64, C64, C64, C128};
  return kTypes[static_cast<size_t>(dtype)];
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

// `x` as it would be after a trip through memory.
Value round_to(DType dtype, Value x);

}  // namespace anygpu::lang
