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
  // The scores of this thread's part, scaled, biased, and -inf where hidden. `transposed` rows are keys.
  Values scores(const SharedBlock& products, const Head& head, Value first_row, Value first_column,
                bool transposed) const;
  // Multiplies a part by the dropout's factors, which are the same in every pass.
  Values dropped(Values values, const Head& head, Value first_row, Value first_column, bool transposed) const;
  // Sends `sums * factor` to memory through `stage`. A later span adds what is there, times `kept`.
  void write(std::vector<BlockProduct>& sums, const SharedBlock& stage, Value factor, Value kept,
             const Sequence& sequence, const Head& head, Value first_row, Value length) const;

  const BlockPlan plan;
  const bool causal, continues;
  const Param heads, queries, keys, scale, begin, end, first_slice;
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

// exp(x), for x <= 0.
Value fast_exp(Value x);

}  // namespace anygpu::kernels
