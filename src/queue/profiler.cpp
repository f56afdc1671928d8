#include "queue/profiler.h"

namespace anygpu::queue {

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
}

std::vector<KernelTime> Profiler::finish(Lock& lock) {
  if (timings_.empty()) return {};
  // The host sees a last stamp as soon as the GPU makes it, which ties their clocks together.
  const Timer last = stream_.stamp();
  stream_.wait(lock, stream_.latest());
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const auto between = [&](Timer start, Timer end) {
    return std::chrono::nanoseconds(std::llround(1e6 * device_.milliseconds_between(start, end)));
  };
  std::vector<KernelTime> times;
  for (const auto& [launch, start, end] : timings_) {
    KernelTime& entry = times.emplace_back(launch);
    entry.start = now - between(start, last);
    entry.duration = between(start, end);
    stream_.release(start);
    stream_.release(end);
  }
  stream_.release(last);
  return times;
}

}  // namespace anygpu::queue
