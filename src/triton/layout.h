#pragma once

#include "triton/ir.h"

namespace anygpu::triton {

// Which thread holds which elements of a tile. Each bit of an element's index is a bit of the thread's
// number, or tells a thread's registers apart, or is fixed. Threads that differ only in bits that the layout
// does not name hold copies. Registers are in the order of their elements.
struct Layout {
  // Numbers from 0 are the thread's bits.
  static constexpr int kRegister = -1, kZero = -2, kOne = -3;

  // The index bits of that kind.
  uint32_t mask(int source) const;
  uint32_t registers() const { return 1U << std::popcount(mask(kRegister)); }
  // The part of a register's index that all threads share, and the register for such an index.
  uint32_t index_of(uint32_t slot) const;
  uint32_t slot_of(uint32_t index) const;
  // The sum of the weights of the index bits that `thread` sets. By default that is its part of the index.
  Value weigh(Value thread, std::span<const uint32_t> weights) const;
  Value index_in(Value thread) const;
  // The bits of a thread's number that it names.
  uint32_t thread_mask() const;
  Layout with(uint32_t bit, int source) const;

  auto operator<=>(const Layout&) const = default;

  std::vector<int> sources;  // from the lowest bit
};

// One thread's share of a tile.
struct Share {
  Layout layout;
  Values values;
};

constexpr bool has_bit(uint32_t number, uint32_t bit) { return (number >> bit & 1) != 0; }

// The layout that suits memory: 2^vector_bits neighbours along `axis` in each thread, then the threads side
// by side, and what is left in further registers.
Layout coalesced(const TileType& type, size_t axis, uint32_t vector_bits, uint32_t thread_bits);

}  // namespace anygpu::triton
