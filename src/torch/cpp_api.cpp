#include "anygpu.h"
#include "torch/runtime.h"

namespace anygpu {

c10::Device device(c10::DeviceIndex index) {
  // A driver that is still running kernels can crash at exit, and a thread's objects die before static ones.
  struct Drain {
    ~Drain() { vulkan::drain(); }
  };
  static thread_local const Drain drain;
  vulkan::open(index);
  [[maybe_unused]] static const int kReports = std::atexit([] {
    if (vulkan::report_unheard_faults()) vulkan::exit_in_failure();
  });
  return {backend::kDeviceType, index};
}

}  // namespace anygpu
