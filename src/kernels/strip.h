#pragma once

#include "kernels/attention_pass.h"

// A strip is the rows of attention's scores that belong to one subgroup: one matrix high. It needs no other
// subgroup until the next block of columns. Its scores are lists of a thread's elements, matrix by matrix.
namespace anygpu::kernels {

struct StripPlan {
  BlockPlan blocks;
  uint32_t threads;
  uint32_t across;  // the matrices of scores that a strip has at once
  uint32_t held;    // the matrices of a result that one launch gives
  bool prefetches;

  uint32_t result_slices(const Target& target) const {
    return ceil_div(blocks.features, held * target.matrix_columns);
  }
};

// For a pass that multiplies `factors` of its own rows, and sums up `results`.
std::optional<StripPlan> plan_strips(const Target& target, const Attention& attention, uint32_t factors,
                                     uint32_t results);

class Strip {
 public:
  using Head = AttentionPass::Head;

  // With `by_keys` the rows are keys. `first_row` is the group's.
  Strip(const AttentionPass& pass, const StripPlan& plan, Value first_row, bool by_keys);

  // The strip's rows of each sequence, as left factors. They pass through `blocks`.
  std::vector<Values> keep(const std::vector<const Sequence*>& sequences, const Head& head,
                           const std::array<SharedBlock, 2>& blocks) const;
  // Visits the columns of a block that the strip can see, some at a time.
  void for_columns(Value first_column, const std::function<void(Value within)>& visit) const;
  // kept * block^T
  Values products(const Values& kept, const SharedBlock& block, Value within) const;
  // Adds the bias, and makes hidden scores -inf.
  Values masked(Values scores, const Head& head, Value first_column) const;
  // sums += elements * block
  void accumulate(Variables& sums, const Values& elements, const SharedBlock& block, Value within) const;

  // Gives each element of one matrix its whole row, combined.
  Values of_rows(const Values& elements, Value (*combine)(Value, Value)) const;
  // Calls `visit` once for each row that exists, with one of its elements.
  void for_rows(const Values& elements, const std::function<void(Value row, Value element)>& visit) const;
  // Memory has a number for each query of a group or a block, from `first` on, in the order of `slot`.
  Values of_queries(const Shared& memory, uint32_t first, Value within) const;
  Value slot(Value query) const;

  Variables new_sums() const { return Variables(Values(plan_.held, constant(Type::SumMatrix, 0))); }
  void write(const Values& sums, Value factor, const Sequence& sequence, const Head& head) const;

 private:
  // Of each element within its matrix.
  Values coordinates(bool rows) const;
  uint32_t first_of(uint32_t matrix) const;
  Value first_feature(uint32_t matrix) const;
  MatrixPlace stage(uint32_t column = 0) const { return stage_.place(own_, u32(column)); }
  Values as_left(const Values& elements) const;

  const AttentionPass& pass_;
  const StripPlan& plan_;
  Value first_row_, own_, top_;  // the strip's first row is `own_` in the group, and `top_` in the sequence
  Value length_, lane_;
  bool by_keys_;
  // Where sums cannot become a factor in registers, two matrices hold the even and the odd columns. Their
  // elements then pair up into words, which leave through shared memory in the order of the columns.
  bool interleaves_;
  SharedBlock stage_;
  Shared row_results_, counting_;
};

}  // namespace anygpu::kernels
