#include "torch/runtime.h"

// What `torch.anygpu` needs beyond `torch.accelerator`, as operators, so that no Python header is involved.
namespace anygpu::backend {
namespace {

c10::Dict<std::string, int64_t> stats() {
  queue::Counts total;
  for (queue::Queue* queue : queue::open_queues()) {
    const queue::Counts counts = queue->counts();
    total = {total.launches + counts.launches, total.barriers + counts.barriers,
             total.batches + counts.batches, total.compiles + counts.compiles,
             total.disk_hits + counts.disk_hits};
  }
  c10::Dict<std::string, int64_t> all;
  all.insert("launches", total.launches);
  all.insert("compiles", total.compiles);
  all.insert("fallbacks", fallback_count());
  all.insert("disk_cache_hits", total.disk_hits);
  all.insert("barriers", total.barriers);
  all.insert("batches", total.batches);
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

// Waits without raising a fault, which nobody is left to handle.
void drain() {
  for (queue::Queue* queue : queue::open_queues()) queue->empty_cache();
}

TORCH_LIBRARY(anygpu, library) {
  library.def("device_count", [] { return int64_t{queue::device_count()}; });
  library.def("current_device", [] { return int64_t{current_device()}; });
  library.def("is_initialized", [] { return !queue::open_queues().empty(); });
  library.def("in_bad_fork", [] { return queue::in_bad_fork(); });
  library.def("default_generator", [](int64_t device) { return default_generator(resolve(device)); });
  library.def("max_devices", [] { return int64_t{queue::kMaxDevices}; });
  library.def("properties", &properties);
  library.def("stats", &stats);
  library.def("drain", &drain);
}

}  // namespace
}  // namespace anygpu::backend
