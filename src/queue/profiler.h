#pragma once

#include <chrono>

#include "queue/group.h"
#include "queue/stream.h"

namespace anygpu::queue {

// The call that this thread is in. It names kernels in profiles.
inline kernels::Caller& current_caller() {
  static thread_local kernels::Caller caller;
  return caller;
}

// The outermost operator gives the name.
class OperatorScope {
 public:
  // `name` must live for good.
  explicit OperatorScope(const char* name) : outer_(current_caller().name) {
    if (outer_ == nullptr) current_caller().name = name;
  }
  OperatorScope(const OperatorScope&) = delete;
  ~OperatorScope() { current_caller().name = outer_; }

 private:
  const char* outer_;
};

struct KernelTime {
  std::string kernel, operators;
  uint64_t event;                            // of the last of those
  std::chrono::nanoseconds start, duration;  // from the epoch of the host's system clock
};

// Times launches, which then run one at a time.
class Profiler {
 public:
  // Throws if the GPU has no timers.
  Profiler(Device& device, Stream& stream) : device_(device), stream_(stream), origin_(stream.stamp()) {}

  // `group` is the one that the launch comes from, if it was held back.
  void launch(LaunchRecord& record, const Group* group);
  std::vector<KernelTime> finish(Lock& lock);

 private:
  struct Timing {
    KernelTime launch;
    Timer start, end;
  };

  std::chrono::nanoseconds between(Timer start, Timer end) const;
  // Frees the timers of `timings_`, whose launches must have finished.
  void read_timers();

  Device& device_;
  Stream& stream_;
  Timer origin_;
  std::vector<Timing> timings_;
  std::vector<KernelTime> times_;  // from `origin_`
};

}  // namespace anygpu::queue
