#include "triton/layout.h"

namespace anygpu::triton {

uint32_t Layout::mask(int source) const {
  uint32_t bits = 0;
  for (size_t bit = 0; bit < sources.size(); ++bit) bits |= (sources[bit] == source ? 1U : 0U) << bit;
  return bits;
}

uint32_t Layout::index_of(uint32_t slot) const {
  uint32_t index = 0, next = 0;
  for (size_t bit = 0; bit < sources.size(); ++bit) {
    if (sources[bit] == kRegister ? has_bit(slot, next++) : sources[bit] == kOne) index |= 1U << bit;
  }
  return index;
}

uint32_t Layout::slot_of(uint32_t index) const {
  uint32_t slot = 0, next = 0;
  for (size_t bit = 0; bit < sources.size(); ++bit) {
    if (sources[bit] == kRegister) slot |= (index >> bit & 1) << next++;
  }
  return slot;
}

Value Layout::weigh(Value thread, std::span<const uint32_t> weights) const {
  Value sum = u32(0);
  for (size_t bit = 0, length = 1; bit < sources.size(); bit += length, length = 1) {
    if (sources[bit] < 0 || weights[bit] == 0) continue;
    // Neighbouring bits go together.
    while (bit + length < sources.size() && sources[bit + length] == sources[bit + length - 1] + 1 &&
           weights[bit + length] == weights[bit] << length)
      ++length;
    sum = sum + (thread >> sources[bit] & ((1U << length) - 1)) * weights[bit];
  }
  return sum;
}

Value Layout::index_in(Value thread) const {
  std::vector<uint32_t> weights;
  for (size_t bit = 0; bit < sources.size(); ++bit) weights.push_back(1U << bit);
  return weigh(thread, weights);
}

uint32_t Layout::thread_mask() const {
  uint32_t bits = 0;
  for (const int source : sources) bits |= source >= 0 ? 1U << source : 0;
  return bits;
}

Layout Layout::with(uint32_t bit, int source) const {
  Layout changed = *this;
  changed.sources.at(bit) = source;
  return changed;
}

Layout coalesced(const TileType& type, size_t axis, uint32_t vector_bits, uint32_t thread_bits) {
  const uint32_t bits = type.bits();
  Layout layout = {std::vector(bits, Layout::kRegister)};
  if (bits == 0) return layout;
  std::vector<uint32_t> order(bits);
  std::iota(order.begin(), order.end(), 0);
  const auto first = order.begin() + type.first_bit(axis);
  std::rotate(order.begin(), first, first + type.axes[axis]);
  const uint32_t threads = std::min(bits, thread_bits), skipped = std::min(vector_bits, bits - threads);
  for (uint32_t bit = 0; bit < threads; ++bit) layout.sources[order[skipped + bit]] = static_cast<int>(bit);
  return layout;
}

}  // namespace anygpu::triton
