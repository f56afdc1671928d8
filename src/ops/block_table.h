#pragma once

#include "kernels/attention/attention.h"
#include "ops/domain.h"

namespace anygpu::ops {

// For each (batch, head, block of queries), `counts` says how many of its `indices` name a block of keys.
// Batches and heads repeat if there are too few.
struct BlockList {
  Array counts, indices;
};

// PyTorch's BlockMask. The list of full blocks may be absent.
struct BlockLists {
  BlockList partial, full;
  int64_t block_queries, block_keys;
};

// Which blocks of attention's scores are hidden, and which are shown in full. It holds the counts of both in
// every rectangle from the first corner, so four loads answer for a range of any size.
class BlockTable {
 public:
  // `shape` is that of the scores.
  BlockTable(const Dims& shape, const BlockLists& lists);
  // Hides the blocks in which a bias is minus infinity throughout. It hides none if any of `factors` is huge,
  // since a hidden infinity still makes a NaN.
  BlockTable(const Dims& shape, const Array& bias, Arrays factors);

  // Sets `block_mask` and `key_range`, which are valid while the table lives.
  void apply_to(AttentionFunctions& functions) const;

 private:
  void allocate(Launcher& launcher, const Dims& shape, bool has_batches, bool has_heads);
  void add_up();

  int64_t block_queries_, block_keys_;
  // Over (batch, head, row, column, shown or full), with a first row and column of zeros. Until `add_up`,
  // each entry is for one block alone.
  Array sums_;
  Array ranges_;  // over (batch, head, row, begin or end), in keys
};

// The first word below `end` for which `holds` does, or else `end`. Once it holds, it must go on doing so.
Value first_where(Value end, const std::function<Value(Value)>& holds);

}  // namespace anygpu::ops
