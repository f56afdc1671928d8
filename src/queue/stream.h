#pragma once

#include <mutex>

#include "queue/block.h"
#include "queue/hazards.h"
#include "queue/kernel_cache.h"

namespace anygpu::queue {

// Kernels may report their faults side by side, as the threads of one do.
inline bool needs_order(const Use& use) { return block_of(use.storage).faults.slot < 0; }

// Of the queue's one mutex. It is recursive, since what Fusion holds back comes in again as launches.
using Lock = std::unique_lock<std::recursive_mutex>;

// Launches that a driver has encoded once, with the barriers between them.
struct EncodedLaunches {
  std::unique_ptr<Commands> commands;
  int64_t barriers = 0;
};

// Puts commands in order, with barriers between them, in batches that suit the watchdog. From a launch whose
// kernel is still compiling, commands wait in a backlog, and the host goes on. A command on shared memory has
// finished when its call returns, as on the CPU, since the process may signal another next, or be ended.
class Stream {
 public:
  Stream(Device& device, Failures& failures);

  // `around` is given the dispatch to make, and may put commands on either side, in the same batch.
  void launch(LaunchRecord& record, const std::function<void(const std::function<void()>&)>& around = {});
  // It has no commands unless one batch has room for the launches, and their kernels have run before.
  EncodedLaunches encode(std::span<LaunchRecord> records);
  // Runs them, and ends the batch. False, with nothing done, while earlier commands wait for a kernel.
  bool run(const EncodedLaunches& launches);
  void copy(const Block& to, uint64_t to_offset, const Block& from, uint64_t from_offset, uint64_t bytes);
  void barrier();
  // Takes a spare timer unless it is given one.
  Timer stamp(Timer timer = 0);
  void release(Timer timer) { spare_timers_.push_back(timer); }
  // Deletes a freed block once the backlog no longer names it.
  void forget(Block* block);

  // The batch that holds the latest command.
  Serial latest() const { return closed_ + (is_open_ ? 1 : 0); }
  // Ends the open batch, if it is `serial` or an earlier one.
  void submit(Serial serial = UINT64_MAX);
  bool is_done(Serial serial);
  void wait(Serial serial);
  // Lets other threads in while it waits.
  void wait(Lock& lock, Serial serial);
  // Waits until the backlog is no longer than `length`.
  void catch_up(size_t length = SIZE_MAX);

  int64_t barriers() const { return barriers_; }
  int64_t batches() const { return static_cast<int64_t>(closed_); }

 private:
  struct Waiting {
    std::shared_ptr<const Kernel> kernel;
    std::function<void()> issue;
  };

  template <class Issue>
  void add(Issue issue);
  template <class Commands>
  void borrowing_shared(std::span<const Use> uses, const Commands& commands);
  void order(std::span<const Access> accesses);
  int64_t work_of(const LaunchRecord& record, int64_t groups) const;
  int64_t dispatch(LaunchRecord& record);
  void dispatch_slice(const LaunchRecord& record, uint32_t groups);
  void count(int64_t work);

  Device& device_;
  Failures& failures_;
  lang::Target target_;
  Hazards hazards_;
  std::deque<Waiting> backlog_;
  std::vector<Timer> spare_timers_;
  Serial closed_;
  bool is_open_ = false;
  int64_t batch_commands_ = 0, batch_work_ = 0, batch_parameter_bytes_ = 0, barriers_ = 0;
};

}  // namespace anygpu::queue
