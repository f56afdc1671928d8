#pragma once

#include "ops/domain.h"

// Folds over ranges whose ends come from data, such as bags, segments and runs of equal indices. One thread
// folds a range. So that it takes few steps for any data, earlier launches fold the aligned pieces that lie
// inside long ranges, and then the pieces of those pieces.
namespace anygpu::ops {

// A range of up to four pieces is folded one item after another, as on the CPU.
constexpr uint8_t kUsualPieceBits = 8;
constexpr int64_t short_range(uint32_t piece_bits = kUsualPieceBits) { return int64_t{4} << piece_bits; }

constexpr uint32_t most_levels(uint32_t piece_bits) { return 30 / piece_bits; }
// Whether a thread's trips stay few enough, and the levels reach over any range.
constexpr bool suits_pieces(uint32_t bits) {
  return (int64_t{2} << bits) * most_levels(bits) + short_range(bits) <= kMostTrips &&
         short_range(bits) << (bits * most_levels(bits)) > UINT32_MAX;
}
static_assert(suits_pieces(kUsualPieceBits));

// What a fold takes on average, for ranges that share `items`.
inline int64_t trips_per_range(int64_t items, int64_t ranges) {
  return std::min(ceil_div(items, std::max<int64_t>(ranges, 1)), 2 * short_range());
}

// One lane's items, inside a kernel, as any struct with these methods gives them.
struct Sequence {
  template <class Items>
  Sequence(const Items& items)
      : item(std::bind_front(&Items::item, items)),
        merge(std::bind_front(&Items::merge, items)),
        absorb(std::bind_front(&Items::absorb, items)),
        is_in_long_range(std::bind_front(&Items::is_in_long_range, items)) {}

  // The state of item `i` alone.
  std::function<Values(Value i)> item;
  std::function<Values(const Values& earlier, const Values& later)> merge;
  std::function<Values(const Values& state, Value i)> absorb;
  // Must hold if the items in [begin, end) belong to one range that is not short.
  std::function<Value(Value begin, Value end)> is_in_long_range;
};

// The states of the pieces, as words: level after level, each piece with all its lanes.
class Pieces {
 public:
  // `items` lie along `axis`, and lanes along the others. `longest` bounds a range, and `words` a state.
  struct Layout {
    int64_t axis, items, longest, words;
    // A piece of level 1 has 2^bits items, and one of a higher level that many pieces of the level below.
    uint8_t bits = kUsualPieceBits;
  };

  // Folds the pieces. So far `each` must have only operands that stand still along the axis.
  template <class Items>
  Pieces(Domain& each, const Items& items, const Layout& layout) {
    fold_pieces(each, layout, [&](Pieces pieces, OutputTable states, Input level, Input piece) -> Function {
      return [=, sequence = items] { pieces.fold_piece(sequence, states, level, piece); };
    });
  }

  // `start` merged with the items in [begin, end).
  Values fold(const Sequence& sequence, const Values& start, Value begin, Value end) const;

 private:
  using MakeFunction = std::function<Function(Pieces, OutputTable, Input level, Input piece)>;

  void fold_pieces(Domain& each, const Layout& layout, const MakeFunction& make);
  void fold_piece(const Sequence& sequence, OutputTable states, Value level, Value piece) const;
  Value span_of(Value level) const { return u32(1) << (level * bits_); }
  Value locate(Value level, Value first_item) const;
  Values load(Value level, Value first_item, const Values& model) const;

  Table states_;
  Input lane_, lanes_, items_, levels_;
  uint8_t words_ = 0, bits_ = kUsualPieceBits;
};

// Ranges that lie between ascending edges.
class Edges {
 public:
  // The edges lie along the last axis of `edges`, whose other axes are the domain's first.
  Edges(Domain& each, const Array& edges)
      : edges_(each.table(edges)),
        base_(each.row_start(edges)),
        stride_(each.word(edges.stride(-1))),
        count_(each.word(edges.size(-1))) {}

  // The range that holds item `i`, or -1.
  Value owner(Value i) const;
  Value is_in_long_range(Value begin, Value end, uint32_t piece_bits = kUsualPieceBits) const;
  // A range's first item and its end. It is empty, and `check` fails, unless it lies within `size`.
  std::pair<Value, Value> checked(Value range, Value size, Check check) const;

 private:
  Value at(Value i) const { return convert(edges_.load(base_ + i * stride_), Type::I64); }

  Table edges_;
  Input base_, stride_, count_;
};

}  // namespace anygpu::ops
