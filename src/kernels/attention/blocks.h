#pragma once

#include "kernels/attention/pass.h"
#include "kernels/attention/shared_block.h"

namespace anygpu::kernels {

// A group's blocks of Q, K, V and dO, on their way through shared memory. If the heads are in slices, one
// kept block and one streamed block serve both sides in turn.
class Blocks {
 public:
  Blocks(const BoundPass& pass, const BoundPass::Place& place);

  static uint32_t bytes(const AttentionSchedule& schedule, DType dtype, AttentionPass pass);

  // Starts to load the streamed blocks that the next `advance` shows, if there are registers to hold them.
  void request(const Head& head, Value first_column);
  // Shows the streamed blocks at `first_column`, which were requested, and requests those at `next`.
  // `meanwhile` may write other shared memory, which all threads see once they have multiplied.
  void advance(const Head& head, Value first_column, Value next, const Block& meanwhile = {});

  // For each slice of the head, calls `multiply` with that of the kept block and of the streamed one.
  void for_slices(Side side,
                  const std::function<void(const SharedBlock&, const SharedBlock&)>& multiply) const;
  // For each slice of which the launch gives results, calls it with its number and that of the streamed
  // block.
  void for_held_slices(Side side, const std::function<void(uint32_t, const SharedBlock&)>& multiply) const;

  // For register tiles, whose heads are always in slices. The kept block's memory, with an entry for each
  // row and thread across. It is free between products, after a barrier.
  SharedBlock exchange() const;
  // As many streamed columns from `first` on as that has, with the features of which the launch gives
  // results. `multiply` gets a panel of them at a time, and how many have passed. The caller's barrier comes
  // first.
  void for_panels(Side side, uint32_t first,
                  const std::function<void(Value passed, const SharedBlock&)>& multiply) const;

  // For kept rows that go on to registers. Shows as many from `row` on as the streamed blocks have room for.
  const std::vector<SharedBlock>& show_kept(Value row) const;

 private:
  SharedBlock::Source kept_source(Side side, Value row, Value feature) const;
  SharedBlock::Source streamed_source(Side side, const Head& head, Value column, Value feature) const;
  SharedBlock::Source source(const Sequence& sequence, const Head& head, Value first, Value length,
                             Value feature) const;
  void load(const SharedBlock& block, const SharedBlock::Source& source) const {
    block.load(source, pass_.schedule.unrolls);
  }

  const BoundPass& pass_;
  BoundPass::Place place_;
  bool is_sliced_;
  std::vector<SharedBlock> kept_, streamed_;
  std::optional<Variables> fetched_;
  Head head_;  // and first column, of the streamed blocks that are shown
  Value first_column_;
};

}  // namespace anygpu::kernels
