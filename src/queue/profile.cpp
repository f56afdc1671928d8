#include "queue/operator_name.h"
#include "queue/queue.h"

namespace anygpu::queue {

void Queue::start_profile() {
  const Lock lock(mutex_);
  if (profile_) throw std::runtime_error("this device is being profiled already");
  fusion_.flush();
  spare_timers_.push_back(stamp());  // a GPU that has no timers says so now
  profile_.emplace();
}

void Queue::time(const kernels::Launch& launch, const std::function<void()>& dispatch) {
  const char* caller = current_operator() != nullptr ? current_operator() : "";
  KernelTime entry = {launch.name(), fusion_.running() != nullptr ? fusion_.running()->label() : caller, 0,
                      0};
  commands_.barrier();
  VkQueryPool start = stamp();
  dispatch();
  profile_.value().push_back({std::move(entry), start, stamp()});
}

std::vector<KernelTime> Queue::stop_profile() {
  Lock lock(mutex_);
  fusion_.flush();
  const std::vector<Timing> timings = std::exchange(profile_, {}).value_or(std::vector<Timing>());
  wait(lock, commands_.latest());
  std::vector<KernelTime> times;
  for (const auto& [launch, start, end] : timings) {
    KernelTime& entry = times.emplace_back(launch);
    entry.start = 1000 * commands_.milliseconds_between(timings[0].start, start);
    entry.duration = 1000 * commands_.milliseconds_between(start, end);
  }
  for (const Timing& timing : timings) spare_timers_.insert(spare_timers_.end(), {timing.start, timing.end});
  return times;
}

}  // namespace anygpu::queue
