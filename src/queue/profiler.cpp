#include "queue/profiler.h"

namespace anygpu::queue {
namespace {

// Metal has a limited number of timers, so a long profile reuses them.
constexpr size_t kMostUnread = 1024;

}  // namespace

void Profiler::launch(LaunchRecord& record, const Group* group) {
  const kernels::Caller caller = group != nullptr ? group->last_caller() : current_caller();
  const char* name = caller.name != nullptr ? caller.name : "";
  KernelTime entry = {record.kernel->name, group != nullptr ? group->label() : name, caller.event};
  record.kernel->pipeline.wait();
  stream_.launch(record, [&](const std::function<void()>& dispatch) {
    stream_.barrier();
    const Timer start = stream_.stamp();
    dispatch();
    timings_.push_back({std::move(entry), start, stream_.stamp()});
  });
  stream_.catch_up();
  if (timings_.size() < kMostUnread) return;
  stream_.wait(stream_.latest());
  read_timers();
}

std::chrono::nanoseconds Profiler::between(Timer start, Timer end) const {
  return std::chrono::nanoseconds(std::llround(1e6 * device_.milliseconds_between(start, end)));
}

void Profiler::read_timers() {
  for (auto& [launch, start, end] : std::exchange(timings_, {})) {
    launch.start = between(origin_, start);
    launch.duration = between(start, end);
    times_.push_back(std::move(launch));
    stream_.release(start);
    stream_.release(end);
  }
}

std::vector<KernelTime> Profiler::finish(Lock& lock) {
  if (!timings_.empty() || !times_.empty()) {
    // The host sees a last stamp as soon as the GPU makes it, which ties their clocks together.
    const Timer last = stream_.stamp();
    stream_.wait(lock, stream_.latest());
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    const std::chrono::nanoseconds origin = now - between(origin_, last);
    read_timers();
    for (KernelTime& time : times_) time.start += origin;
    stream_.release(last);
  }
  stream_.release(origin_);
  return std::move(times_);
}

}  // namespace anygpu::queue
