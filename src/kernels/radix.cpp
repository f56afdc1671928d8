#include "kernels/radix.h"

#include "kernels/skeletons.h"
#include "kernels/walk.h"
#include "lang/group.h"

namespace anygpu::kernels {
namespace {

constexpr uint32_t kItems = kSortTile / kThreads, kSlotBits = std::countr_zero(kSortTile),
                   kDigits = 1U << kDigitBits;
static_assert(kItems == 8 && kDigits == kThreads, "a thread has eight counters, and looks after one digit");

// The sum of `x` over the threads before this one, and over all.
std::pair<Value, Value> sums_over_group(Value x) {
  Variables total({x});
  Variable before(u32(0));
  butterfly(total, 1, u32(kThreads), [&](Value distance, const Values& theirs) {
    before = before + select((thread_id() & distance) != 0, theirs[0], 0);
    total[0] = total[0] + theirs[0];
  });
  return {before, total[0]};
}

// Sorts a tile in shared memory. Only a word moves for each key: its slot, under the bits to sort by.
class TileSorter {
 public:
  TileSorter() : memory_(Type::U32, kSortTile + kSortTile / 32), words_(own_slots()) {}

  // Puts `field` of each word's slot in place of the bits above it.
  void label(const std::function<Value(Value slot)>& field) {
    for (uint32_t i = 0; i < kItems; ++i)
      words_[i] = (field(slot_of(words_[i])) << kSlotBits) | slot_of(words_[i]);
  }
  void sort(Value bits) {
    loop(kSlotBits, kSlotBits + bits, 4, [&](Value shift) { sort_by_four_bits(shift); });
  }
  // After a sort.
  Value word(Value rank) const { return memory_.load(padded(rank)); }
  static Value slot_of(Value word) { return word & (kSortTile - 1); }

 private:
  static Value padded(Value index) { return index + (index >> 5); }
  static Value own(uint32_t i) { return padded(thread_id() * kItems) + i; }
  static Values own_slots() {
    Values slots;
    for (uint32_t i = 0; i < kItems; ++i) slots.push_back(thread_id() * kItems + i);
    return slots;
  }

  // Digits d and d + 8 share a counter, in halves of a word. A running sum over the counters, digit by digit
  // and thread by thread, says where each thread's words of each digit start.
  void sort_by_four_bits(Value shift) {
    const Values words = words_;
    const auto lane = [&](Value word) { return (word >> shift) & 7; };
    const auto is_upper = [&](Value word) { return ((word >> shift) & 8) != 0; };
    const auto counter = [](Value digit) { return padded(thread_id()) + digit * (kThreads + kThreads / 32); };
    Value lower = u32(0), upper = u32(0);  // four bits for each digit
    Values ranks;
    for (const Value word : words) {
      const Value one = u32(1) << (4 * lane(word));
      ranks.push_back((select(is_upper(word), upper, lower) >> (4 * lane(word))) & 15);
      lower = lower + select(is_upper(word), 0, one);
      upper = upper + select(is_upper(word), one, 0);
    }
    barrier();
    for (uint32_t i = 0; i < 8; ++i)
      memory_.store(counter(u32(i)), ((lower >> (4 * i)) & 15) | (((upper >> (4 * i)) & 15) << 16));
    barrier();
    Values sums = {u32(0)};
    for (uint32_t i = 0; i < kItems; ++i) sums.push_back(sums.back() + memory_.load(own(i)));
    const auto [before, total] = sums_over_group(sums.back());
    for (uint32_t i = 0; i < kItems; ++i) memory_.store(own(i), before + (total << 16) + sums[i]);
    barrier();
    for (uint32_t i = 0; i < kItems; ++i) {
      const Value starts = memory_.load(counter(lane(words[i])));
      ranks[i] = ranks[i] + select(is_upper(words[i]), starts >> 16, starts & 0xffff);
    }
    barrier();
    for (uint32_t i = 0; i < kItems; ++i) memory_.store(padded(ranks[i]), words[i]);
    barrier();
    for (uint32_t i = 0; i < kItems; ++i) words_[i] = memory_.load(own(i));
  }

  Shared memory_;
  Variables words_;
};

struct BoundRows {
  BoundRows(Launch& launch, const KeyRows& rows, bool writes)
      : length(launch.count(rows.length)), keys(launch.bind(rows.keys, writes)) {
    if (launch.specialize(rows.places.has_value())) places = launch.bind(rows.places.value(), writes);
  }

  Value key(Value row, Value place) const { return keys.load(row * length + min(place, length - 1)); }
  // The key and where it came from.
  Values entry(Value row, Value place) const {
    return {key(row, place), places ? places->load(row * length + min(place, length - 1)) : place};
  }
  void store(Value row, Value place, const Values& entry) const {
    keys.store(row * length + place, entry[0]);
    places.value().store(row * length + place, entry[1]);
  }

  Param length;
  Bound keys;
  std::optional<Bound> places;
};

// A row is cut into parts of a few tiles, each for one group. `counts` is over (row, digit, part).
struct Parts {
  Parts(Launch& launch, const KeyRows& from, uint32_t shift, int64_t tiles, const View& table, bool counting)
      : from(launch, from, false),
        counts(launch.bind(table, counting)),
        shift(launch.param(shift)),
        size(launch.count(tiles * kSortTile)),
        per_row(launch.divisor(ceil_div(from.length, tiles * kSortTile))) {
    launch.repeat(tiles);
  }

  Value digit(Value key) const { return (key >> shift) & (kDigits - 1); }
  // Of the digit that this thread looks after.
  Value counter(Value row, Value part) const { return (row * kDigits + thread_id()) * per_row.size + part; }
  void for_each_tile(Value part, const std::function<void(Value first)>& visit) const {
    loop(part * size, min(part * size + size, from.length), kSortTile, visit);
  }

  BoundRows from;
  Bound counts;
  Param shift, size;
  Divisor per_row;
};

void count_digits(const Parts& parts, Value row, Value part) {
  const Shared counts(Type::U32, kDigits);
  counts.store(thread_id(), 0);
  barrier();
  parts.for_each_tile(part, [&](Value first) {
    Values keys;
    for (uint32_t i = 0; i < kSortTile; i += kThreads)
      keys.push_back(parts.from.key(row, first + thread_id() + i));
    for (uint32_t i = 0; i < kItems; ++i)
      when(first + thread_id() + i * kThreads < parts.from.length,
           [&] { counts.add(parts.digit(keys[i]), 1); });
  });
  barrier();
  parts.counts.store(parts.counter(row, part), counts.load(thread_id()));
}

// The counts are running sums by now. A tile is sorted first, so that each digit's keys are written together.
void distribute(const Parts& parts, const BoundRows& to, Value row, Value part) {
  const Shared next(Type::U32, kDigits), moves(Type::U32, kDigits);
  const Value lower_digits =
                  sums_over_group(parts.counts.load(parts.counter(row, parts.per_row.size - 1))).first,
              earlier_parts = parts.counts.load(parts.counter(row, max(part, 1) - 1));
  next.store(thread_id(), lower_digits + select(part == 0, 0, earlier_parts));
  parts.for_each_tile(part, [&](Value first) {
    const Value count = parts.from.length - first;
    TileSorter tile;
    tile.label([&](Value slot) {
      return select(slot < count, parts.digit(parts.from.key(row, first + slot)), kDigits - 1);
    });
    tile.sort(u32(kDigitBits));
    const auto digit_at = [&](Value rank) { return tile.word(rank) >> kSlotBits; };
    std::vector<Values> entries;
    for (uint32_t i = 0; i < kSortTile; i += kThreads)
      entries.push_back(parts.from.entry(row, first + TileSorter::slot_of(tile.word(thread_id() + i))));
    for (uint32_t i = 0; i < kSortTile; i += kThreads) {
      const Value rank = thread_id() + i, digit = digit_at(rank);
      when(rank == 0 || digit != digit_at(max(rank, 1) - 1),
           [&] { moves.store(digit, next.load(digit) - rank); });
    }
    barrier();
    for (uint32_t i = 0; i < kItems; ++i) {
      const Value rank = thread_id() + i * kThreads, digit = digit_at(rank), place = moves.load(digit) + rank;
      when(rank < count, [&] { to.store(row, place, entries[i]); });
      when(rank == kSortTile - 1 || digit != digit_at(min(rank + 1, kSortTile - 1)),
           [&] { next.store(digit, place + 1); });
    }
  });
}

}  // namespace

// Short rows share a tile, each padded to a power of two, and a last round sorts by their numbers.
void sort_tiles(Launcher& launcher, const KeyRows& to, const KeyRows& from, uint32_t bits, int64_t kept) {
  constexpr uint32_t kField = 16;
  const uint32_t room = std::bit_ceil(static_cast<uint32_t>(std::min<int64_t>(from.length, kSortTile)));
  const int64_t tiles = ceil_div(from.length, kSortTile);
  Launch launch(launcher, "sort tiles");
  const BoundRows source(launch, from, false), target(launch, to, true);
  const Param place_bits = launch.param(std::countr_zero(room)), key_bits = launch.param(bits),
              rows = launch.count(from.rows), written = launch.count(kept);
  const Divisor per_row = launch.divisor(tiles);
  launch.repeat(ceil_div(bits, 4));
  launch.run(ceil_div(from.rows, kSortTile / room) * tiles, kThreads, from.rows * from.length * 12,
             [&](Value group) {
               const Quotient own = per_row.divide(group);
               const Value row_bits = kSlotBits - place_bits;
               const auto row = [&](Value slot) { return (own.whole << row_bits) + (slot >> place_bits); };
               const auto rank = [&](Value slot) { return slot & ((u32(1) << place_bits) - 1); };
               const auto place = [&](Value slot) { return own.rest * kSortTile + rank(slot); };
               TileSorter tile;
               loop(0, key_bits + kField, kField, [&](Value shift) {
                 const Value by_rows = shift >= key_bits;
                 tile.label([&](Value slot) {
                   const Value key = select(place(slot) < source.length,
                                            source.key(min(row(slot), rows - 1), place(slot)), UINT32_MAX);
                   return select(by_rows, slot >> place_bits, key >> (shift & kField));
                 });
                 tile.sort(select(by_rows, row_bits, min(key_bits - shift, kField)));
               });
               std::vector<Values> entries;
               for (uint32_t i = 0; i < kSortTile; i += kThreads) {
                 const Value slot = TileSorter::slot_of(tile.word(thread_id() + i));
                 entries.push_back(source.entry(min(row(slot), rows - 1), place(slot)));
               }
               for (uint32_t i = 0; i < kItems; ++i) {
                 const Value slot = thread_id() + i * kThreads;
                 when(row(slot) < rows && place(slot) < source.length && rank(slot) < written,
                      [&] { target.store(row(slot), own.rest * written + rank(slot), entries[i]); });
               }
             });
}

void sort_by_digit(Launcher& launcher, const KeyRows& to, const KeyRows& from, uint32_t shift) {
  constexpr int64_t kGroupsPerCore = 16, kMostTiles = 16;
  const int64_t per_row = ceil_div(from.length, kSortTile);
  const int64_t tiles =
      std::min(ceil_div(from.rows * per_row, kGroupsPerCore * launcher.target().cores), kMostTiles);
  const Dims shape = {from.rows * kDigits, ceil_div(per_row, tiles)};
  const Scratch counts(launcher, DType::U32, product(shape), row_major_strides(shape));
  const int64_t groups = from.rows * shape[1], keys = from.rows * from.length;

  Launch counting(launcher, "count digits");
  const Parts counted(counting, from, shift, tiles, counts.view, true);
  counting.run(groups, kThreads, 4 * keys, [&](Value group) {
    const auto [row, part] = counted.per_row.divide(group);
    count_digits(counted, row, part);
  });
  scan(launcher, {shape, 1, {Operand::element(counts.view)}, {.type = Type::U32}, {}, {counts.view}});

  Launch moving(launcher, "sort by digit");
  const Parts moved(moving, from, shift, tiles, counts.view, false);
  const BoundRows target(moving, to, true);
  moving.run(groups, kThreads, 32 * keys, [&](Value group) {
    const auto [row, part] = moved.per_row.divide(group);
    distribute(moved, target, row, part);
  });
}

}  // namespace anygpu::kernels
