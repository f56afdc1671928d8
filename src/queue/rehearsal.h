#pragma once

#include "queue/kernel_cache.h"

namespace anygpu::queue {

// Runs nothing. It has the kernels of its launches compiled in the background, and notes whether all are.
class Rehearsal final : public kernels::Launcher {
 public:
  Rehearsal(kernels::Launcher& queue, KernelCache& kernels) : queue_(queue), kernels_(kernels) {}

  bool has_all_kernels() const { return has_all_kernels_; }

  const lang::Target& target() const override { return queue_.target(); }
  const Launcher& owner() const override { return queue_; }
  std::shared_ptr<kernels::Storage> scratch(uint64_t) override {
    return std::make_shared<kernels::Storage>(kernels::Storage{&queue_});
  }
  void launch(const kernels::Launch& launch) override {
    has_all_kernels_ &= kernels_.record_of(launch, Need::Later).kernel->can_run();
  }

 private:
  kernels::Launcher& queue_;
  KernelCache& kernels_;
  bool has_all_kernels_ = true;
};

}  // namespace anygpu::queue
