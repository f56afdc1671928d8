#include "torch/runtime.h"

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
                                     {"bytes_read", &Counts::bytes_read}}) {
    int64_t total = 0;
    for (queue::Queue* queue : queue::open_queues()) total += queue->counts().*member;
    all.insert(name, total);
  }
  all.insert("fallbacks", fallback_count());
  return all;
}

// In the order of DeviceProperties in Python.
std::tuple<std::string, std::string, bool, bool, int64_t, int64_t, int64_t, int64_t> properties(
    int64_t device) {
  const vulkan::Adapter& gpu = queue::adapter(static_cast<int>(device));
  return {gpu.name,
          gpu.driver,
          gpu.is_software(),
          gpu.type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
          gpu.memory_budget(0).second,
          gpu.max_allocation,
          gpu.target.cores,
          gpu.target.subgroup_size};
}

// Kernel, operators, start and duration, a list each.
auto stop_profile(int64_t device) {
  std::tuple<std::vector<std::string>, std::vector<std::string>, std::vector<double>, std::vector<double>>
      columns;
  auto& [kernels, operators, starts, durations] = columns;
  for (const queue::KernelTime& time :
       with_torch_errors([&] { return queue::open(resolve(device)).stop_profile(); })) {
    kernels.push_back(time.kernel);
    operators.push_back(time.operators);
    starts.push_back(time.start);
    durations.push_back(time.duration);
  }
  return columns;
}

TORCH_LIBRARY(anygpu, library) {
  library.def("device_count", [] { return int64_t{queue::device_count()}; });
  library.def("current_device", [] { return int64_t{current_device()}; });
  library.def("is_initialized", [] { return !queue::open_queues().empty(); });
  library.def("in_bad_fork", [] { return queue::in_bad_fork(); });
  library.def("default_generator", [](int64_t device) { return default_generator(resolve(device)); });
  library.def("max_devices", [] { return int64_t{queue::kMaxDevices}; });
  library.def("properties", &properties);
  library.def("features", [](int64_t device) {
    return lang::feature_names(queue::open(resolve(device)).target().features);
  });
  library.def("stats", &stats);
  library.def("start_profile", [](int64_t device) { queue::open(resolve(device)).start_profile(); });
  library.def("stop_profile", &stop_profile);
  library.def("drain", [] { queue::drain(); });
}

}  // namespace
}  // namespace anygpu::backend
