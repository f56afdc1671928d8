#pragma once

#include "kernels/attention.h"
#include "kernels/blocks.h"

// What the forward and backward passes of attention share. A group keeps a block of rows of the scores, which
// are queries or keys, and steps through blocks of their columns. A few threads share each row.
namespace anygpu::kernels {

struct BlockPlan {
  bool cooperative;
  DType dtype;                       // of the factors in shared memory
  uint32_t rows, columns, features;  // features are padded
  uint32_t parts;                    // of a row
  // Where shared memory has too little room for a head, `features` is that of a slice, and they pass through
  // in turn. A launch gives as many slices of its results as the registers hold.
  uint32_t slices = 1, held = 1;

  uint32_t threads() const { return rows * parts; }
};

// The columns that one launch steps through. A long sequence takes several, which add to each other.
struct Span {
  int64_t begin, end;
  uint32_t first_slice = 0;
};

// A group's steps cannot be cut for the watchdog, so `length` columns, each visited `repeats` times, are.
std::vector<Span> spans(const BlockPlan& plan, int64_t length, int64_t repeats = 1);

// The largest blocks that fit in shared memory and in the registers.
std::optional<BlockPlan> plan_blocks(const Target& target, DType dtype, int64_t features, bool backward);

// A view over (batch, head, position, feature), inside a kernel.
struct Sequence {
  Sequence(Launch& launch, const View& view, bool writes);
  Value offset(Value batch, Value head, Value position) const;

  Bound bound;
  Param batch_stride, head_stride, position_stride;
};

class AttentionPass {
 public:
  struct Head {
    Value batch, head;
  };

  // There is a group for each of `grouped_heads` heads of a batch, and each block of `length` rows.
  AttentionPass(Launch& launch, const Attention& attention, const BlockPlan& plan, int64_t grouped_heads,
                int64_t length, Span span);

  int64_t groups() const { return groups_; }
  int64_t work() const { return work_; }
  // The group's head and its first row. With `longest_last`, the rows with most columns still start first.
  std::pair<Head, Value> place(Value group, bool longest_last) const;
  Value last_key(Value first_query) const { return causal ? min(end, first_query + plan.rows) : Value(end); }
  // This thread's row in the block, and the first column of its part.
  Value row() const;
  Value part(uint32_t columns) const;
  // `x` combined with that of the row's other threads.
  Value of_row(Value x, Value (*combine)(Value, Value)) const;
  Value flat_query(const Head& head, Value query) const {
    return (head.batch * heads + head.head) * queries + query;
  }

  SharedBlock::Source source(const Sequence& sequence, const Head& head, Value first, Value length,
                             Value slice = u32(0)) const;
  bool has_bias() const { return bias_.has_value(); }
  Value bias(const Head& head, Value query, Value key) const;
  // The scores of this thread's part, scaled, biased, and -inf where hidden. `transposed` rows are keys.
  Values scores(const SharedBlock& products, const Head& head, Value first_row, Value first_column,
                bool transposed) const;
  // Multiplies a part by the dropout's factors, which are the same in every pass.
  Values dropped(Values values, const Head& head, Value first_row, Value first_column, bool transposed) const;
  // Stores 16 bytes of a row, unless they lie beyond its features. A later span adds what is there, times
  // `kept`.
  void store(const Sequence& sequence, const Head& head, Value row, Value feature, Values values,
             Value kept) const;
  // Stores `sums * factor`, by way of `stage`.
  void write(std::vector<BlockProduct>& sums, const SharedBlock& stage, Value factor, Value kept,
             const Sequence& sequence, const Head& head, Value first_row, Value length) const;

  const BlockPlan plan;
  const bool causal, continues;
  const Param heads, queries, keys, scale, begin, end, first_slice;
  const Param slices;     // as a constant, it would have compilers write out their loop, and spill
  const Divisor sharing;  // query heads for each key head

 private:
  uint32_t features_;
  int64_t groups_, work_;
  Divisor grouped_heads_, all_heads_;
  Param blocks_;
  std::optional<Sequence> bias_;
  Param bias_stride_;
  bool drops_;
  Param drop_below_, keep_factor_, generator_;
  std::optional<Bound> state_;
};

enum Gradients : uint8_t { kOfQueries = 1, kOfKeys = 2, kOfValues = 4 };

// With keys as rows, a pass gives the gradients of the keys and the values; with queries, that of the
// queries. Each recomputes the probabilities, and neither needs atomics.
struct BackwardPass : AttentionPass {
  BackwardPass(Launch& launch, const Attention& attention, const AttentionGradients& gradients,
               const BlockPlan& plan, Span span, int wanted);

  // Visits the query heads that a group's rows meet, with the columns that they may see.
  void for_heads(const Head& own, Value first_row,
                 const std::function<void(const Head&, Value begin, Value end)>& visit) const;
  // Where that head's columns come from.
  Head passing_head(const Head& head) const {
    return by_keys ? head : Head{head.batch, sharing.divide(head.head).whole};
  }

  const bool by_keys;
  const Sequence query, key, value, upstream, first_result, second_result;
  const Bound log_sums, row_terms;
};

// Two sequences whose blocks move through shared memory together.
class BlockPair {
 public:
  using Head = AttentionPass::Head;

  BlockPair(const AttentionPass& pass, uint32_t rows, const Sequence& first, const Sequence& second,
            Value length, bool prefetches = true);

  // Starts to load the blocks that the next `advance` shows, if there are registers to hold them.
  void request(const Head& head, Value position);
  // Shows the blocks at `position`, which were requested, and requests those at `next`. `meanwhile` runs
  // while no thread reads shared memory.
  void advance(const Head& head, Value position, std::optional<Value> next = {}, const Block& meanwhile = {});
  // A slice of one block, with no barrier.
  void load(size_t i, const Head& head, Value position, Value slice) const {
    blocks[i].load(pass_.source(*sequences_[i], head, position, length_, slice));
  }

  const std::array<SharedBlock, 2> blocks;

 private:
  SharedBlock::Source source(size_t i, const Head& head, Value position) const {
    return pass_.source(*sequences_[i], head, position, length_);
  }

  const AttentionPass& pass_;
  std::array<const Sequence*, 2> sequences_;
  Value length_;
  bool prefetches_;
  std::optional<Variables> fetched_;
};

// exp(x), for x <= 0.
Value fast_exp(Value x);

}  // namespace anygpu::kernels
