#pragma once

#include "lang/group.h"
#include "triton/layout.h"

namespace anygpu::triton {

// Where a tile's words lie in shared memory. A tile that does not fit passes through in pieces, which some
// bits of its index number.
struct Placement {
  // Rows of the bits `columns`, with padding against bank conflicts. Bits of `piece_mask` are left out.
  static Placement rows(uint32_t bits, const std::vector<uint32_t>& columns,
                        const std::vector<uint32_t>& rows, uint32_t piece_mask);

  uint32_t weigh(uint32_t index) const;
  // Calls `visit` with `piece` set to each in turn.
  void for_pieces(const std::function<void()>& visit);

  std::vector<uint32_t> weights;  // in words, of each bit of the index
  uint32_t words = 1, pitch = 0;
  uint32_t piece_mask = 0, piece = 0;
};

std::vector<uint32_t> bit_range(uint32_t first, uint32_t count);

// A value as 32-bit words, which is all that shared memory holds, and back.
Values to_words(const Values& values, uint32_t word);
Values from_words(Type type, const std::function<Values(uint32_t word)>& words);

// The threads that run one of Triton's programs, and the one shared array through which they trade elements.
// Each use of it starts with a barrier, so all threads must reach it.
class Threads {
 public:
  // Shuffles reach within the lowest `lane_bits` of a thread's number.
  Threads(uint32_t bits, uint32_t lane_bits);

  uint32_t bits() const { return bits_; }
  uint32_t lane_bits() const { return lane_bits_; }
  bool has_copies(const Layout& layout) const { return layout.thread_mask() != (1U << bits_) - 1; }
  // Of the threads that hold copies, one.
  Value is_owner(const Layout& layout) const;

  // The same tile in another layout.
  Values move(const Share& share, const Layout& to);
  // The owners' values, in all the threads that should hold copies.
  Values from_owners(const Share& share) {
    return has_copies(share.layout) ? exchange(share, share.layout) : share.values;
  }

  uint32_t capacity() const;  // in words
  const Shared& memory() const { return memory_; }
  // Waits until the memory is free, and makes it long enough.
  void claim(uint32_t words);
  // Of the current piece, at `base` words from the start, a multiple of 4.
  void write(const Share& words, const Placement& placement, Value base) const;
  Values read(const Layout& layout, const Placement& placement, Value base) const;
  // Replaces those of `words` that lie in the current piece.
  void read_piece(Values& words, const Layout& layout, const Placement& placement) const;
  Value load(Value address) const { return memory_.load_component(address >> 2, address & 3); }

 private:
  Values exchange(const Share& share, const Layout& to);
  Placement place_for_exchange(const Layout& from, const Layout& to) const;

  uint32_t bits_, lane_bits_;
  Shared memory_;
};

// Whether a thread's elements, and a register's, lie in the current piece.
Value thread_is_in_piece(const Layout& layout, const Placement& placement, Value thread);
bool index_is_in_piece(const Layout& layout, const Placement& placement, uint32_t index);

}  // namespace anygpu::triton
