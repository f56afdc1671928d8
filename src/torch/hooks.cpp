#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/csrc/autograd/function.h>

#include "ops/lookup.h"
#include "torch/runtime.h"

namespace anygpu::backend {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return vulkan::device_count() > 0; }
  c10::DeviceIndex deviceCount() const override { return vulkan::device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return vulkan::if_open(index) != nullptr; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return new_generator(device); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }

  bool isPinnedPtr(const void* data) const override {
    // Beside a usable CUDA, PyTorch's factories pin with CUDA's allocator, and then ask us about the result.
    if (at::globalContext().isPinnedPtr(data, c10::kCUDA)) return true;
    return std::ranges::any_of(vulkan::open_queues(), [&](queue::Queue* queue) {
      return queue->allocator()->find_pinned(data, 1) != nullptr;
    });
  }

  c10::Device getDeviceFromPtr(void* data) const override { return device_at(data); }
};

// Autograd's threads work for the one that ran the forward pass.
uint64_t calling_thread() {
  const auto node = torch::autograd::get_current_node();
  return node ? node->thread_id() : at::RecordFunction::currentThreadId();
}

[[maybe_unused]] const bool kHooksAreSet = [] {
  queue::Faults::caller = calling_thread;
  ops::is_deterministic = [] { return at::globalContext().deterministicAlgorithms(); };
  c10::register_privateuse1_backend("anygpu");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(kDeviceType);  // starts nothing; until then, no pointer counts as pinned
  return true;
}();

}  // namespace
}  // namespace anygpu::backend
