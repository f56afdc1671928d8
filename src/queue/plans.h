#pragma once

#include "queue/kernel_cache.h"

namespace anygpu::queue {

// The launches of operations that recur, by signature. Planning a small launch takes the host longer than
// running it takes the GPU, and a model repeats a few operations on ever new memory.
class Plans {
 public:
  using Issue = std::function<void(LaunchRecord&)>;

  // With ANYGPU_CHECK_KEYS=1 every operation is planned again, and compared with what its signature found.
  Plans(kernels::Launcher& queue, KernelCache& kernels, Issue issue);

  // Does what `planner` would do on the queue.
  void run(const kernels::Signature& signature, const kernels::Planner& planner);
  void clear() { plans_.clear(); }

 private:
  // Its storages are numbered as in the signature, and then come the scratches.
  struct Step {
    LaunchRecord record;
    SmallVector<uint32_t, 8> used, bound;
  };
  struct Plan {
    bool does_the_same(const Plan& other) const;

    std::string signature;
    std::vector<uint64_t> scratch_bytes;
    std::vector<Step> steps;
  };
  class Drafter;

  std::shared_ptr<Plan> draft(const kernels::Signature& signature, const kernels::Planner& planner);
  // False, with nothing done, if a kernel did not compile or memory is short.
  bool follow(const Plan& plan, const kernels::Signature& signature);

  kernels::Launcher& queue_;
  KernelCache& kernels_;
  Issue issue_;
  bool checks_keys_;
  // By the signature's digest. One that has been seen only once has no plan yet.
  std::unordered_map<uint64_t, std::shared_ptr<Plan>> plans_;
};

}  // namespace anygpu::queue
