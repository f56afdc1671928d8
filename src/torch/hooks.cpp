#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "torch/runtime.h"

namespace anygpu::backend {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return queue::device_count() > 0; }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(queue::device_count());
  }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return queue::if_open(device) != nullptr; }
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
    return std::ranges::any_of(queue::open_queues(),
                               [&](queue::Queue* queue) { return queue->is_pinned(data); });
  }

  c10::Device getDeviceFromPtr(void* data) const override {
    const queue::Queue* owner = &locate(data, current_device()).queue;
    c10::DeviceIndex index = 0;
    while (queue::if_open(index) != owner) ++index;
    return {kDeviceType, index};
  }
};

[[maybe_unused]] const bool kRegistered = [] {
  c10::register_privateuse1_backend("anygpu");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(kDeviceType);  // starts nothing; until then, no pointer counts as pinned
  return true;
}();

}  // namespace
}  // namespace anygpu::backend
