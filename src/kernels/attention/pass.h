#pragma once

#include "kernels/attention/attention.h"
#include "kernels/expression.h"

// Every pass is of one shape. A group keeps some rows of two sequences, and streams the two others past them:
//
//                        kept    streamed   products             results
//   output               Q       K, V       S = Q K^T            O += P V
//   queries' gradient    Q, dO   K, V       S, dP = dO V^T       dQ += dS K
//   keys' and values'    K, V    Q, dO      S^T, dP^T            dK += dS^T Q, dV += P^T dO
namespace anygpu::kernels {

// Q and K are on one side of that table, and V and dO on the other.
enum Side : uint8_t { kKeySide, kValueSide };

constexpr bool has_keys_as_rows(AttentionPass pass) { return pass >= AttentionPass::KeyGradient; }
constexpr bool has_result(AttentionPass pass, Side side) {
  using enum AttentionPass;
  return pass == KeyAndValueGradients || (side == kValueSide) == (pass == Output || pass == ValueGradient);
}
// dP is needed for dS alone.
constexpr uint32_t count_products(AttentionPass pass) { return has_result(pass, kKeySide) ? 2 : 1; }
constexpr uint32_t count_results(AttentionPass pass) {
  return pass == AttentionPass::KeyAndValueGradients ? 2 : 1;
}

// The part of a pass that one launch does: some columns, and the results' features from `first_feature` on.
// A launch adds to what those for earlier columns have left.
struct Span {
  int64_t begin, end;
  uint32_t first_feature;
};

// A group's loop cannot be cut for the watchdog, so a long sequence takes several launches.
int64_t longest_span(const Attention& attention, AttentionPass pass, const AttentionSchedule& schedule);
void attend_in_spans(Launcher& launcher, const Attention& attention, AttentionPass pass,
                     const AttentionSchedule& schedule, int64_t size);

void attend_forward(Launcher& launcher, const Attention& attention, const AttentionSchedule& schedule,
                    Span span);
void attend_backward(Launcher& launcher, const Attention& attention, AttentionPass pass,
                     const AttentionSchedule& schedule, Span span);

// The logarithm of exp(maximum) * total. For a total of zero it is infinity, from which the backward pass
// finds every probability zero.
Value log_sum(Value maximum, Value total);

struct Head {
  Value batch, number;
};

// A view over (batch, head, position, feature), inside a kernel.
struct Sequence {
  Sequence() = default;
  Sequence(Launch& launch, const View& view, bool writes);
  Value offset(const Head& head, Value position) const;

  Bound bound;
  Param batch_stride, head_stride, position_stride;
};

// Some rows by some columns of the scores of one query head.
struct Region {
  Head head;
  Value first_row, rows, first_column, columns;
};

// What a region has of the places that the mask shows.
struct Coverage {
  Value any, all;
};

// A bound of the rows or the columns. Where sequences lie end to end, each group has its own.
struct Limit {
  operator Value() const { return own ? *own : Value(common); }

  Param common;
  std::optional<Value> own;
};

// One launch of a pass, as its kernel sees it.
class BoundPass {
 public:
  // Where a group works. With keys as rows, the head is theirs.
  struct Place {
    Head head;
    Value first_row, split;
  };

  BoundPass(Launch& launch, const Attention& attention, AttentionPass pass, const AttentionSchedule& schedule,
            Span span);

  // Sets the limits for `body`.
  void run(Launch& launch, const std::function<void(const Place&)>& body);

  Head key_head(const Head& head) const { return {head.batch, sharing.divide(head.number).whole}; }
  // A query's place among the log-sums.
  Value flat_query(const Head& head, Value query) const {
    return (head.batch * heads_ + head.number) * (by_keys ? column_count : row_count).common + query;
  }

  // Calls one of the functions for a place of the scores, or for the nearest one that exists.
  Values call(const Function& function, Loads& loads, const Head& head, Value row, Value column,
              std::optional<Value> score = {}, std::optional<Value> gradient = {}) const;
  void fail_if(Value is_bad) const;
  // Rows and columns beyond the ends are left out of account.
  Coverage coverage(const Region& region) const;
  // Whether such a region lies in one of the mask's own blocks.
  bool is_in_one_block(const Region& region) const;
  // The whole blocks of the columns from `begin` to `end` that a group may see.
  std::array<Value, 2> narrowed(const Head& head, Value first_row, Value begin, Value end) const;
  // The first block from column `from` on that the mask does not hide from a group, or one at `end` or
  // beyond.
  Value next_block(const Head& head, Value first_row, Value from, Value end) const;
  // Visits each such block, from `first` on, which is one. It is told the next one too.
  void for_blocks(const Head& head, Value first_row, Value first, Value end,
                  const std::function<void(Value first_column, Value next)>& visit) const;

  // Stores four or eight neighbours in a row of a result, unless they lie beyond its features. A later span
  // adds what is there, times `earlier_share`.
  void store(Side side, const Head& head, Value row, Value feature, Values values, Value earlier_share) const;

  const AttentionPass kind;
  const AttentionSchedule schedule;
  const AttentionFunctions& functions;
  const bool by_keys, continues;
  const uint32_t features;
  Limit row_count, column_count, begin, end;
  const Param first_feature;
  const Param slices;             // as a constant, it would have compilers write out their loop, and spill
  const Param scale, kept_scale;  // the bits of floats
  const Divisor sharing;          // query heads for each key head
  std::array<Sequence, 2> kept, streamed, results;  // by side
  const Bound log_sums;

 private:
  // Narrows the limits to a group's sequence, and gives its first row.
  Value enter_part(const Function& locate, Value block);

  Streams no_streams_;
  BoundOperands operands_;
  Param heads_, row_blocks_;
  Divisor own_heads_, all_heads_, groups_of_a_split_;
  int64_t groups_ = 0, work_ = 0;
};

}  // namespace anygpu::kernels
