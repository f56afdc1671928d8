#pragma once

#include "lang/value.h"

// What is known of a word while a kernel is traced. The passes come too late for code that chooses its loads.
namespace anygpu::lang {

// An index as `base + offset`, where only the kernel knows `base`, a multiple of `alignment`.
struct SplitIndex {
  bool is_constant() const { return base.is_literal(); }
  Value whole() const { return base + u32(offset); }

  Value base;
  uint32_t alignment;  // a power of two
  uint32_t offset;
};

// Follows sums, products with constants, and divisions by powers of two, none of which may wrap. So from
// (8 * n + 5) / 4 it gets 2 * n and 1.
SplitIndex split_index(Value index);

// Whether two values come from the same operations on the same values.
bool is_same_value(Value a, Value b);

}  // namespace anygpu::lang
