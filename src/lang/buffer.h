#pragma once

#include "lang/dtype.h"

namespace anygpu::lang {

// A kernel's window on one allocation. Indices count elements from the allocation's start.
struct Buffer {
  uint32_t binding = 0;
  DType dtype = DType::F32;

  Value load(Value index) const;
  void store(Value index, Value x) const;

  // `count` neighbours, a power of two, in few accesses. `index` must be a multiple of `count`.
  Values load_vector(Value index, uint32_t count) const;
  void store_vector(Value index, const Values& values) const;

  // load_vector in two steps, so that other work can come between asking for the bits and needing them.
  Values load_bits(Value index, uint32_t count) const;
  Values unpack(const Values& words, uint32_t count) const;
  Values pack(const Values& values) const;

  // Replaces an element by `change` of it, atomically. Elements of up to 32 bits only.
  void update(Value index, const std::function<Value(Value)>& change) const;
  // An atomic addition, for integers of any size and for numbers made of float32 or less. The two words of
  // an element are added apart, so the element is right once all additions are done.
  void add(Value index, Value x) const;
  // An atomic maximum, for words.
  void raise(Value index, Value x) const;
};

}  // namespace anygpu::lang
