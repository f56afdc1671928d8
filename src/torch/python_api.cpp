#include <c10/util/ScopeExit.h>

#include "queue/lazy_memory.h"
#include "queue/settings.h"
#include "torch/recall.h"

// What `torch.anygpu` needs beyond `torch.accelerator`, as operators, so that no Python header is involved.
namespace anygpu::backend {
namespace {

c10::Dict<std::string, int64_t> stats() {
  using queue::Counts;
  c10::Dict<std::string, int64_t> all;
  for (const auto& [name, member] : {std::pair("launches", &Counts::launches),
                                     {"compiles", &Counts::compiles},
                                     {"disk_cache_hits", &Counts::disk_hits},
                                     {"barriers", &Counts::barriers},
                                     {"batches", &Counts::batches},
                                     {"reads", &Counts::reads},
                                     {"bytes_read", &Counts::bytes_read},
                                     {"races", &Counts::races}}) {
    int64_t total = 0;
    for (queue::Queue* queue : vulkan::open_queues()) total += queue->counts().*member;
    all.insert(name, total);
  }
  all.insert("fallbacks", fallback_count());
  return all;
}

// In the order of DeviceProperties in Python.
std::tuple<std::string, std::string, bool, bool, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>
properties(int64_t device) {
  const vulkan::Adapter& gpu = vulkan::adapter(static_cast<int>(device));
  return std::tuple(gpu.name, gpu.driver, gpu.is_software(), gpu.description.is_integrated(),
                    memory_info(resolve(device)).second, gpu.max_allocation, gpu.target.cores,
                    gpu.description.properties11.subgroupSize,
                    gpu.description.basics().limits.maxComputeWorkGroupInvocations, gpu.target.shared_bytes);
}

// Kernel, operators, start and duration, a list each. Times are microseconds from the first launch.
auto stop_profile(int64_t device) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  std::tuple<std::vector<std::string>, std::vector<std::string>, std::vector<double>, std::vector<double>>
      columns;
  auto& [kernels, operators, starts, durations] = columns;
  const auto times = with_torch_errors([&] { return vulkan::open(resolve(device)).stop_profile(); });
  for (const queue::KernelTime& time : times) {
    kernels.push_back(time.kernel);
    operators.push_back(time.operators);
    starts.push_back(Microseconds(time.start - times[0].start).count());
    durations.push_back(Microseconds(time.duration).count());
  }
  return columns;
}

// Before Python ends. If it gives false, the process will fail once Python has cleaned up.
bool finish() {
  vulkan::drain();
  if (!vulkan::report_unheard_faults()) return true;
  std::atexit(vulkan::exit_in_failure);
  return false;
}

// Launches what Fusion holds back, as any event does. The host does not wait.
void flush(int64_t device) {
  queue::Event unused;
  vulkan::open(resolve(device)).record(unused, false);
}

// Its result is for end_lazy_memory.
int64_t begin_lazy_memory() {
  queue::lazy_memory::is_on = true;
  return static_cast<int64_t>(queue::lazy_memory::shortages.load());
}

// Every tensor that was written meanwhile then has its memory, or this raises.
void end_lazy_memory(int64_t device, int64_t shortages) {
  const auto end = c10::make_scope_exit([] { queue::lazy_memory::is_on = false; });
  flush(device);
  if (std::cmp_not_equal(queue::lazy_memory::shortages.load(), shortages))
    with_torch_errors([&] { vulkan::open(resolve(device)).raise_unheard(); });
}

TORCH_LIBRARY(anygpu, library) {
  library.def("device_count", [] { return int64_t{vulkan::device_count()}; });
  library.def("preferred_device_count", [] {
    int count = 0;
    while (count < vulkan::device_count() && !vulkan::adapter(count).is_spare) ++count;
    return int64_t{count};
  });
  library.def("current_device", [] { return int64_t{current_device()}; });
  library.def("is_initialized", [] { return !vulkan::open_queues().empty(); });
  library.def("in_bad_fork", [] { return vulkan::in_bad_fork(); });
  library.def("default_generator", [](int64_t device) { return default_generator(resolve(device)); });
  library.def("max_devices", [] { return int64_t{vulkan::kMaxDevices}; });
  library.def("properties", &properties);
  library.def("features", [](int64_t device) {
    return lang::feature_names(vulkan::open(resolve(device)).target().features);
  });
  library.def("family", [](int64_t device) {
    return std::string(vulkan::adapter(resolve(device)).target.tuning.family);
  });
  library.def("rejections", [] { return vulkan::rejections(); });
  library.def("limit_memory", [](int64_t device, double fraction) {
    const auto total = static_cast<double>(vulkan::adapter(resolve(device)).memory_for_tensors().second);
    const uint64_t limit = fraction < 1 ? static_cast<uint64_t>(fraction * total) : vulkan::memory_limit();
    vulkan::open(resolve(device)).allocator()->set_limit(limit);
  });
  library.def("is_on", [](const std::string& variable, bool by_default) {
    return queue::is_on(variable.c_str(), by_default);
  });
  library.def("stats", &stats);
  library.def("start_profile", [](int64_t device) { vulkan::open(resolve(device)).start_profile(); });
  library.def("stop_profile", &stop_profile);
  library.def("flush", &flush);
  library.def("begin_lazy_memory", &begin_lazy_memory);
  library.def("end_lazy_memory", &end_lazy_memory);
  library.def("finish", &finish);
  library.def("forget_history", [] {
    for (queue::Queue* queue : vulkan::open_queues()) queue->forget_history();
    PointwiseCall::forget_all();
  });
}

}  // namespace
}  // namespace anygpu::backend
