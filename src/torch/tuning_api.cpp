#include "torch/runtime.h"

// What `python -m torch_anygpu tune` needs of a queue's tuner.
namespace anygpu::backend {
namespace {

queue::Locked<queue::Tuner> tuner_of(int64_t device) { return vulkan::open(resolve(device)).tuner(); }

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  library.def("begin_tuning", [](int64_t device) { vulkan::open_to_tune(static_cast<int>(device)); });
  library.def("survey_rows", [](int64_t device) {
    const auto tuner = tuner_of(device);
    const auto& [kind, rows, schedules] = tuner->survey();
    return std::tuple(kind, rows, schedules);
  });
  library.def("settle_row", [](int64_t device, const std::string& kind, const std::string& row) {
    tuner_of(device)->settle(kind, row);
  });
  library.def("save_rows", [](int64_t device) { tuner_of(device)->save_rows(); });
  library.def("settled_rows", [](int64_t device) {
    c10::Dict<std::string, std::string> rows;
    for (const auto& [kind, row] : tuner_of(device)->settled_rows()) rows.insert(kind, row);
    return rows;
  });
}

}  // namespace
}  // namespace anygpu::backend
