#include "torch/runtime.h"

// Kernels for torch.profiler, through a plug-in of Kineto. PyTorch for Windows exports none of Kineto.
#if __has_include(<kineto/libkineto.h>) && !defined(_WIN32)

#define FMT_HEADER_ONLY
#include <kineto/libkineto.h>
#include <kineto/output_base.h>

namespace anygpu::backend {
namespace {

using libkineto::ActivityType;

// Process ids end below this, and a trace needs a row for each GPU that is no process's.
constexpr int64_t kFirstRow = libkineto::kExceedMaxPid;

std::mutex devices_mutex;
std::atomic<bool> is_profiling = false;
std::map<c10::DeviceIndex, std::string> devices;  // those in use, each with the reason if it is not timed
thread_local std::vector<uint64_t> outer_events;

class Profile final : public libkineto::IActivityProfilerSession {
 public:
  void start() override {
    is_profiling = true;
    for (c10::DeviceIndex device = 0; device < vulkan::kMaxDevices; ++device) {
      if (vulkan::if_open(device) != nullptr) join_profile(device);
    }
  }

  void stop() override {
    is_profiling = false;
    const std::scoped_lock lock(devices_mutex);
    for (const auto& [device, reason] : std::exchange(devices, {})) {
      if (reason.empty()) {
        kernels_[device] = vulkan::open(device).stop_profile();
      } else {
        TORCH_WARN("anygpu:", int{device}, " is left out of the profile: ", reason);
      }
    }
  }

  void pushCorrelationId(uint64_t event) override {
    outer_events.push_back(std::exchange(queue::current_caller().event, event));
  }

  void popCorrelationId() override {
    if (outer_events.empty()) return;
    queue::current_caller().event = outer_events.back();
    outer_events.pop_back();
  }

  void processTrace(libkineto::ActivityLogger& logger) override { processTrace(logger, {}, 0, 0); }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_event,
                    int64_t start, int64_t) override {
    for (const auto& [device, kernels] : kernels_) {
      const std::string name = "anygpu:" + std::to_string(device);
      logger.handleDeviceInfo({device, kFirstRow + device, name, vulkan::adapter(device).name}, start);
      for (const queue::KernelTime& kernel : kernels) {
        buffer_->emplace_activity(buffer_->span, ActivityType::CONCURRENT_KERNEL,
                                  kernel.kernel + ": " + kernel.operators);
        libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
        activity.device = static_cast<uint8_t>(device);
        activity.id = static_cast<int32_t>(buffer_->activities.size());
        activity.startTime = kernel.start.count();
        activity.endTime = (kernel.start + kernel.duration).count();
        if (find_event) activity.linked = find_event(static_cast<int32_t>(kernel.event));
        activity.log(logger);
      }
    }
  }

  std::vector<std::string> errors() override { return {}; }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(buffer_); }

 private:
  std::map<c10::DeviceIndex, std::vector<queue::KernelTime>> kernels_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const std::set<ActivityType>& availableActivities() const override { return activities_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(const std::set<ActivityType>& wanted,
                                                                 const libkineto::Config&) override {
    return wanted.contains(ActivityType::CONCURRENT_KERNEL) ? std::make_unique<Profile>() : nullptr;
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(int64_t, int64_t,
                                                                 const std::set<ActivityType>& wanted,
                                                                 const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "anygpu";
  std::set<ActivityType> activities_ = {ActivityType::CONCURRENT_KERNEL};
};

[[maybe_unused]] const bool kProfilerIsSet = [] {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<Profiler>(); });
  return true;
}();

}  // namespace

void join_profile(c10::DeviceIndex device) {
  if (!is_profiling) return;
  const std::scoped_lock lock(devices_mutex);
  if (!is_profiling || !devices.try_emplace(device).second) return;
  try {
    vulkan::open(device).start_profile();
  } catch (const std::runtime_error& error) {
    devices[device] = error.what();
  }
}

}  // namespace anygpu::backend

#else

void anygpu::backend::join_profile(c10::DeviceIndex) {}

#endif
