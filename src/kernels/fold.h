#pragma once

#include "kernels/reducer.h"
#include "kernels/walk.h"

namespace anygpu::kernels {

// Enough threads to fill a large GPU.
constexpr int64_t kBusyThreads = 256 * 1024;

// An operation's axes, divided into those that are kept and those that are folded away.
struct FoldAxes {
  FoldAxes(const Dims& shape, AxisSet folded, const Streams& streams);
  // The axes in the order of `model`, for other streams.
  FoldAxes(const Dims& shape, const FoldAxes& model, const Streams& streams);

  // Whether the first stream's neighbours in memory lie along a folded axis.
  bool is_inner() const;

  AxisList kept_order, folded_order;
  Layout kept, folded;
};

// How the threads share a fold. A group works on `kThreads / lanes` kept chunks, with `lanes` threads for
// each. A lane takes `unroll` folded chunks a step. If kept chunks are too few, `splits` groups share one.
struct FoldSchedule {
  FoldSchedule(const Target& target, const FoldAxes& axes, uint32_t width, bool may_split, int64_t trips = 1);

  bool inner;
  uint32_t width, lanes = 1, unroll = 1;
  int64_t splits = 1;
  Walk::Lanes folded_lanes = Walk::Lanes::AsAligned;
};

// The part that reductions and row programs share: walking the folded axes and combining across threads.
class Fold {
 public:
  // What one thread works on.
  struct Place {
    Value lane, split, exists;
    Chunk kept;
  };
  using Element = std::function<Values(const Values&)>;

  Fold(Launch& launch, const FoldAxes& axes, const FoldSchedule& schedule, const Streams& streams);

  int64_t groups() const { return groups_; }
  const Walk& kept() const { return kept_; }
  Place place(Value group) const;

  // The state of each lane of the kept chunk, in every thread. `lift` makes a state from the `inputs`.
  std::vector<Values> fold(const Place& place, const Reducer& reducer, StreamRange inputs,
                           const Element& lift) const;
  // Writes `element` of the `inputs` to the `outputs`, all along the folded axes. Inner schedules only.
  void sweep(const Place& place, StreamRange inputs, StreamRange outputs, const Element& element) const;

 private:
  struct Step {
    std::vector<Chunk> chunks;
    Values exist;
    std::vector<Values> loaded;
  };

  void for_each_step(const Place& place, StreamRange inputs,
                     const std::function<void(const Step&)>& visit) const;

  const FoldSchedule& schedule_;
  const Streams& streams_;
  Walk kept_, folded_;
  Param lane_bits_, steps_;
  Divisor kept_groups_;
  int64_t groups_ = 0;
};

}  // namespace anygpu::kernels
