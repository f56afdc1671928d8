#pragma once

#include "kernels/launch.h"

// The two steps of a stable radix sort of words.
namespace anygpu::kernels {

// How many keys one group sorts, and how many bits a pass over memory sorts by.
constexpr uint32_t kSortTile = 2048, kDigitBits = 8;

// Contiguous rows of keys, with the place in its row that each came from. Without places, none has moved.
struct KeyRows {
  int64_t rows, length;
  View keys;
  std::optional<View> places;
};

// Sorts each tile of a row by the low `bits` of its keys, and writes its first `kept`, tile after tile.
void sort_tiles(Launcher& launcher, const KeyRows& to, const KeyRows& from, uint32_t bits, int64_t kept);
// Sorts whole rows by the digit that starts at bit `shift`.
void sort_by_digit(Launcher& launcher, const KeyRows& to, const KeyRows& from, uint32_t shift);

}  // namespace anygpu::kernels
