#pragma once

#include <list>
#include <memory_resource>
#include <thread>

#include "queue/block.h"
#include "queue/group.h"
#include "queue/memo.h"

namespace anygpu::queue {

// A group in the window. Later groups have a higher `order`.
struct Pending : Group {
  using Group::Group;

  std::pmr::list<Pending>::iterator place;
  uint64_t order = 0;
  uint64_t turn = 0;          // of the call that last added to it
  uint64_t launches = 0;      // made by then, of operations that were not held back
  size_t code = 0;            // about how many instructions its links have
  bool has_recurred = false;  // often enough for a contraction with this epilogue to get a kernel
};

// Holds back operations, merges those that pass values to each other, and runs them when something
// else needs their memory or when they have waited a few operations. What it merges depends on the sequence
// of calls alone. But what has run apart so far goes on doing so, until its own kernel is compiled.
class Fusion {
 public:
  // `recycle` takes a freed block once nothing pending needs it.
  Fusion(kernels::Launcher& launcher, Failures& failures, std::function<void(Block*)> recycle);

  // False if the caller must run the operation itself.
  bool defer(const Dims& shape, const kernels::Views& outputs, const kernels::Expression& expression);
  bool defer(const kernels::Reduction& reduction);
  bool defer(const kernels::RowProgram& rows);
  bool defer(const kernels::Contraction& product);
  // Runs what must come before a command that touches `uses`. If that `overtakes`, the rest may run too.
  void make_way(std::span<const Use> uses, bool overtakes);
  void flush();
  void free(Block* block);

  // All operations between these count as one call, so that a foreach operator's tensors wait together.
  void begin_batch() { ++batch_depth_; }
  void end_batch();

  // While this is on, every chain is fused on sight, so that equal calls always get equal kernels.
  void set_repeatable(bool repeatable) { is_repeatable_ = repeatable; }

  // From here on it fuses what it would in a new process.
  void forget();
  void forget_schedules() { schedules_.clear(); }

  // The group that is running, if any is.
  const Group* running() const { return running_; }
  // Needs no lock.
  bool runs_on_this_thread() const {
    return runner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

 private:
  bool can_defer(const Dims& shape, const kernels::Views& outputs,
                 const kernels::Expression& expression) const;
  // Returns the length of its code.
  size_t rehearse(const kernels::Views& outputs, const kernels::Expression& expression,
                  const kernels::Reduction* reduction = nullptr);
  void enter(Pending& group);
  void attach(Pending& group);
  void detach(Pending& group, std::span<const Use> uses);
  // The groups that must run after `group`, or before it.
  SmallVector<Pending*, 4> neighbours(const Pending& group, bool later) const;
  bool try_release(Block* block);
  void try_splice(Pending& writer);
  void run_oldest();
  void run_stale();
  bool has_recurred(const Group& product);
  bool may_fuse(const kernels::Chain& chain, const std::function<bool()>& has_kernel);

  kernels::Launcher& launcher_;
  Failures& failures_;
  std::function<void(Block*)> recycle_;
  bool enabled_ = true, is_bounded_ = true, is_repeatable_ = false;
  // Groups are too large for malloc's quick path.
  std::pmr::unsynchronized_pool_resource memory_{{.largest_required_pool_block = 2 * sizeof(Pending)}};
  std::pmr::list<Pending> window_{&memory_};
  const Group* running_ = nullptr;
  std::atomic<std::thread::id> runner_;
  Memo<size_t> rehearsed_{1 << 14};
  Memo<kernels::ProductSchedule> schedules_{1 << 12};
  uint64_t order_ = 0, turn_ = 0, launches_ = 0;
  int batch_depth_ = 0;
  std::unordered_set<uint64_t> fused_;           // digests of the chains that have kernels
  std::unordered_map<uint64_t, int> sightings_;  // of those that have none yet
};

}  // namespace anygpu::queue
