#pragma once

#include "queue/stream.h"

namespace anygpu::queue {

// Several ways to compute one result. The first is the one in use.
struct Contest {
  SmallVector<kernels::View*, 2> outputs;  // which a race points at its own memory
  size_t contenders;
  std::function<void(kernels::Launcher&, size_t contender)> run;
};

// Times a contest on the program's own inputs, between its other commands, and compares the results' bits.
// The host does not wait for it. Its memory is apart from the tensors', and lasts as long as it does.
class Race final : private kernels::Launcher {
 public:
  using Issue = std::function<void(LaunchRecord&)>;

  // About the memory that it takes.
  static uint64_t bytes_for(const Contest& contest);
  // Makes every kind of launch that the race would.
  static void rehearse(kernels::Launcher& launcher, const Contest& contest);

  // It throws nothing. One that could not be run has no winner.
  Race(kernels::Launcher& queue, Device& device, Stream& stream, KernelCache& kernels, Issue issue,
       const Contest& contest);

  bool is_over() { return stream_.is_done(last_batch_); }
  // Once it is over: the first contender, unless another gave the same bits in clearly less time.
  std::optional<size_t> finish();

 private:
  struct Allocation : Block {
    std::unique_ptr<Memory> memory;
  };
  struct Lap {
    size_t contender;
    Timer start, end;
  };

  const lang::Target& target() const override { return queue_.target(); }
  const Launcher& owner() const override { return queue_; }
  std::shared_ptr<Storage> scratch(uint64_t bytes) override;
  void launch(const kernels::Launch& launch) override;
  std::shared_ptr<Allocation> allocate(uint64_t bytes, Placement placement);

  kernels::Launcher& queue_;
  Device& device_;
  Stream& stream_;
  KernelCache& kernels_;
  Issue issue_;
  std::vector<std::shared_ptr<Allocation>> scratches_;
  std::shared_ptr<Allocation> checksums_;  // by lap and output
  std::vector<Lap> laps_;
  size_t contenders_, outputs_;
  bool is_void_ = false;
  Serial last_batch_;
};

}  // namespace anygpu::queue
