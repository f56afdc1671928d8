#pragma once

#include "lang/target.h"
#include "vulkan/description.h"

namespace anygpu::vulkan {

constexpr VkBufferUsageFlags kTensorUsage =
    VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
    VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
constexpr auto kSharedHandleType = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;

// The bytes of a heap that the driver grants this process now, and those that the process has.
struct Budget {
  uint64_t unused() const { return granted - std::min(granted, used); }
  // Tensors leave some for copies to and from the host, and for the driver's own needs.
  uint64_t unused_for_tensors() const {
    return unused() - std::min({unused(), granted / 32, uint64_t{128} << 20});
  }

  uint64_t granted = 0, used = 0;
};

// A GPU that anygpu can use, before it is opened.
struct Adapter {
  using HeapUsage = std::array<std::atomic<uint64_t>, VK_MAX_MEMORY_HEAPS>;

  // One for each heap. They move as other programs run.
  std::vector<Budget> budgets() const;
  bool holds_tensors_in(uint32_t heap) const { return (tensor_heaps >> heap & 1) != 0; }
  // {free, total} bytes for tensors, within ANYGPU_MEMORY_LIMIT.
  std::pair<uint64_t, uint64_t> memory_for_tensors() const;
  bool is_software() const { return type == VK_PHYSICAL_DEVICE_TYPE_CPU; }

  std::shared_ptr<const Instance> instance;
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  std::string name, driver;
  std::string uuid, driver_uuid;  // in hexadecimal; processes can share memory only where both agree
  bool can_share = false;
  bool is_spare = false;  // beside a discrete GPU, so that only a program that names it should get it
  VkPhysicalDeviceType type = VK_PHYSICAL_DEVICE_TYPE_OTHER;
  std::array<uint8_t, VK_UUID_SIZE> cache_id = {};
  std::vector<VkExtensionProperties> extensions;
  VkPhysicalDeviceMemoryProperties memory = {};
  // Kept by Memory, since not every driver counts, and software drivers and Windows give more than a heap
  // holds.
  std::shared_ptr<HeapUsage> heap_usage = std::make_shared<HeapUsage>();
  Description description;
  uint32_t tensor_heaps = 0;  // a bit for each
  uint32_t queue_family = 0, timestamp_bits = 0;
  uint64_t max_allocation = 0;
  double nanoseconds_per_tick = 0;
  lang::Target target;
  uint32_t untried_features = 0;  // which it has beside the target's, and which only tuning turns on
};

struct Adapters {
  // Each GPU once, discrete ones first. Software drivers count only where there is nothing else.
  std::vector<Adapter> usable;
  std::vector<std::string> rejections;  // each names a GPU and the reason
};

// ANYGPU_MEMORY_LIMIT, or else the largest number.
uint64_t memory_limit();

// Throws if Vulkan cannot start.
Adapters find_adapters();

}  // namespace anygpu::vulkan
