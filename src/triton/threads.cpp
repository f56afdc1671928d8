#include "triton/threads.h"

#include "lang/trace.h"
#include "triton/kernel.h"

namespace anygpu::triton {
namespace {

constexpr uint32_t kEntryWords = 4, kBanks = 32;
// More would leave room for fewer groups on a core.
constexpr uint32_t kMostExchangedWords = 5000;
// A thread that already holds what it needs among this many bits of registers selects it.
constexpr int kMostSelectedBits = 2;

// Whether each thread has whole entries of shared memory.
bool has_entries(const Layout& layout, const Placement& placement) {
  int found = 0;
  for (size_t bit = 0; bit < layout.sources.size(); ++bit)
    found += layout.sources[bit] == Layout::kRegister && placement.weights[bit] % kEntryWords != 0 ? 1 : 0;
  return found == 2;
}

// The registers of the current piece, by their addresses from the thread's own.
std::map<uint32_t, uint32_t> slots_by_address(const Layout& layout, const Placement& placement) {
  std::map<uint32_t, uint32_t> slots;
  for (uint32_t slot = 0; slot < layout.registers(); ++slot) {
    const uint32_t index = layout.index_of(slot);
    if (index_is_in_piece(layout, placement, index)) slots[placement.weigh(index)] = slot;
  }
  return slots;
}

// The element at `index`, where the bits of `undecided` come from the thread as `to` says.
Value pick(const Share& share, const Layout& to, uint32_t index, uint32_t undecided) {
  if (undecided == 0) return share.values[share.layout.slot_of(index)];
  const int bit = std::countr_zero(undecided);
  undecided &= undecided - 1;
  return select((thread_id() >> to.sources[bit] & 1) != 0, pick(share, to, index | 1U << bit, undecided),
                pick(share, to, index, undecided));
}

}  // namespace

std::vector<uint32_t> bit_range(uint32_t first, uint32_t count) {
  std::vector<uint32_t> bits(count);
  std::iota(bits.begin(), bits.end(), first);
  return bits;
}

Placement Placement::rows(uint32_t bits, const std::vector<uint32_t>& columns,
                          const std::vector<uint32_t>& rows, uint32_t piece_mask) {
  Placement placement = {.weights = std::vector<uint32_t>(bits), .piece_mask = piece_mask};
  const auto lay = [&](const std::vector<uint32_t>& axis) {
    for (const uint32_t bit : axis) {
      if (!has_bit(piece_mask, bit))
        placement.weights[bit] = std::exchange(placement.words, placement.words * 2);
    }
  };
  lay(columns);
  placement.pitch = placement.words =
      placement.words <= kEntryWords ? kEntryWords : placement.words + kEntryWords;
  lay(rows);
  return placement;
}

uint32_t Placement::weigh(uint32_t index) const {
  uint32_t sum = 0;
  for (size_t bit = 0; bit < weights.size(); ++bit) sum += has_bit(index, bit) ? weights[bit] : 0;
  return sum;
}

void Placement::for_pieces(const std::function<void()>& visit) {
  do {
    visit();
    piece = (piece - piece_mask) & piece_mask;
  } while (piece != 0);
}

Value thread_is_in_piece(const Layout& layout, const Placement& placement, Value thread) {
  uint32_t named = 0, wanted = 0;
  for (size_t bit = 0; bit < layout.sources.size(); ++bit) {
    if (layout.sources[bit] < 0 || !has_bit(placement.piece_mask, bit)) continue;
    named |= 1U << layout.sources[bit];
    wanted |= (placement.piece >> bit & 1) << layout.sources[bit];
  }
  return (thread & named) == wanted;
}

bool index_is_in_piece(const Layout& layout, const Placement& placement, uint32_t index) {
  const uint32_t known =
      layout.mask(Layout::kRegister) | layout.mask(Layout::kZero) | layout.mask(Layout::kOne);
  return ((index ^ placement.piece) & placement.piece_mask & known) == 0;
}

Values to_words(const Values& values, uint32_t word) {
  Values words;
  for (const Value x : values) {
    if (is_wide(x.type())) {
      words.push_back(word == 0 ? low(x) : high(x));
    } else {
      words.push_back(x.type() == Type::Bool ? convert(x, Type::U32) : bitcast(x, Type::U32));
    }
  }
  return words;
}

Values from_words(Type type, const std::function<Values(uint32_t word)>& words) {
  Values values = words(0);
  const Values highs = is_wide(type) ? words(1) : Values();
  for (size_t i = 0; i < values.size(); ++i) {
    if (is_wide(type)) {
      values[i] = join(type, values[i], highs[i]);
    } else {
      values[i] = type == Type::Bool ? values[i] != 0 : bitcast(values[i], type);
    }
  }
  return values;
}

Threads::Threads(uint32_t bits, uint32_t lane_bits)
    : bits_(bits), lane_bits_(lane_bits), memory_(Type::U32, 1, kEntryWords) {}

Value Threads::is_owner(const Layout& layout) const {
  return (thread_id() & (((1U << bits_) - 1) & ~layout.thread_mask())) == 0;
}

uint32_t Threads::capacity() const { return target().shared_bytes / 4; }

void Threads::claim(uint32_t words) {
  if (words > capacity())
    throw TooLarge(std::to_string(4 * words) + " bytes of shared memory, and this GPU has " +
                   std::to_string(target().shared_bytes));
  uint32_t& entries = program().shared[memory_.array()].count;
  entries = std::max(entries, (words + kEntryWords - 1) / kEntryWords);
  barrier();
}

void Threads::write(const Share& words, const Placement& placement, Value base) const {
  const Layout& layout = words.layout;
  const Value own = base + layout.weigh(thread_id(), placement.weights);
  const auto slots = slots_by_address(layout, placement);
  when(is_owner(layout) && thread_is_in_piece(layout, placement, thread_id()), [&] {
    for (const auto& [address, slot] : slots) {
      const Value entry = (own >> 2) + address / kEntryWords;
      if (!has_entries(layout, placement)) {
        memory_.store_component(entry, (own & 3) + address % kEntryWords, words.values[slot]);
      } else if (address % kEntryWords == 0) {
        Values four;
        for (uint32_t i = 0; i < kEntryWords; ++i) four.push_back(words.values[slots.at(address + i)]);
        memory_.store_vector(entry, four);
      }
    }
  });
}

Values Threads::read(const Layout& layout, const Placement& placement, Value base) const {
  const Value own = base + layout.weigh(thread_id(), placement.weights);
  Values words(layout.registers()), four;
  for (const auto& [address, slot] : slots_by_address(layout, placement)) {
    const Value entry = (own >> 2) + address / kEntryWords;
    if (has_entries(layout, placement)) {
      if (address % kEntryWords == 0) four = memory_.load_vector(entry);
      words[slot] = four[address % kEntryWords];
    } else {
      words[slot] = memory_.load_component(entry, (own & 3) + address % kEntryWords);
    }
  }
  return words;
}

void Threads::read_piece(Values& words, const Layout& layout, const Placement& placement) const {
  const Values found = read(layout, placement, u32(0));
  const Value is_here = thread_is_in_piece(layout, placement, thread_id());
  words.resize(found.size());
  for (size_t slot = 0; slot < found.size(); ++slot) {
    if (found[slot].is_literal()) continue;
    words[slot] = words[slot].is_literal() ? found[slot] : select(is_here, found[slot], words[slot]);
  }
}

Values Threads::move(const Share& share, const Layout& to) {
  uint32_t undecided = 0;
  for (size_t bit = 0; bit < to.sources.size(); ++bit) {
    const int from = share.layout.sources[bit];
    if (from >= 0 && from != to.sources[bit]) return exchange(share, to);
    if (from == Layout::kRegister && to.sources[bit] >= 0) undecided |= 1U << bit;
  }
  if (std::popcount(undecided) > kMostSelectedBits) return exchange(share, to);
  Values values;
  for (uint32_t slot = 0; slot < to.registers(); ++slot)
    values.push_back(pick(share, to, to.index_of(slot), undecided));
  return values;
}

// Row-major, with gaps that put any three neighbouring bits of the index into different banks.
Placement Threads::place_for_exchange(const Layout& from, const Layout& to) const {
  const uint32_t bits = from.sources.size(), present = ((1U << bits) - 1) & ~from.mask(Layout::kZero);
  const uint32_t in_registers = from.mask(Layout::kRegister) & to.mask(Layout::kRegister);
  for (uint32_t piece_mask = 0;;) {
    Placement placement = {.weights = std::vector<uint32_t>(bits), .piece_mask = piece_mask};
    for (uint32_t bit = 0, padded = 0; bit < bits; ++bit) {
      if (!has_bit(present & ~piece_mask, bit)) continue;
      const uint32_t gap =
          placement.words < kBanks ? 0 : ((kEntryWords << padded++ % 3) - placement.words) % kBanks;
      placement.words += placement.weights[bit] = placement.words + gap;
    }
    if (placement.words <= std::min(capacity(), kMostExchangedWords)) return placement;
    // Pieces of whole registers keep every thread busy.
    const uint32_t handy = in_registers & ~piece_mask & ~(kEntryWords - 1);
    piece_mask |= std::bit_floor(handy != 0 ? handy : present & ~piece_mask);
  }
}

Values Threads::exchange(const Share& share, const Layout& to) {
  Placement placement = place_for_exchange(share.layout, to);
  return from_words(share.values[0].type(), [&](uint32_t word) {
    const Share words = {share.layout, to_words(share.values, word)};
    Values moved;
    placement.for_pieces([&] {
      claim(placement.words);
      write(words, placement, u32(0));
      barrier();
      read_piece(moved, to, placement);
    });
    return moved;
  });
}

}  // namespace anygpu::triton
