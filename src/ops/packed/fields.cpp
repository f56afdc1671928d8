#include "ops/packed/fields.h"

namespace anygpu::ops {

// A block of 18 bytes would take nine loads of two. So a run loads the aligned vectors that cover its bytes,
// and picks its words out of them.
std::pair<Value, Value> StoredBytes::locate(Value place, bool in_a_run) const {
  const SplitIndex split = split_index(skew.exists() ? skew + place : place);
  const Value shift = u32(split.offset % 4 * 8);
  if (split.alignment >= 16) return {words[split.whole() / 4], shift};
  if (!in_a_run) return {words[split.whole() / 4], simplified(split.whole() % 4) * 8};

  const auto covering = [&](uint32_t n) { return words[min(split.base / 16 + n / 4, last) * 4 + n % 4]; };
  const auto by_eights = [&](uint32_t n) {
    return select((split.base & 8) != 0, covering(n + 2), covering(n));
  };
  const auto by_fours = [&](uint32_t n) {
    return split.alignment == 8 ? by_eights(n)
                                : select((split.base & 4) != 0, by_eights(n + 1), by_eights(n));
  };
  const uint32_t n = split.offset / 4;
  if (split.alignment >= 4) return {by_fours(n), shift};
  const Value rest = (split.base & 3) * 8, start = by_fours(n) >> rest;
  if (split.offset % 4 < split.alignment) return {start, shift};
  return {start | by_fours(n + 1) << 1 << (31 - rest), shift};
}

}  // namespace anygpu::ops
