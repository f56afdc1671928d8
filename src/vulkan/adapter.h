#pragma once

#include "lang/target.h"
#include "vulkan/description.h"

namespace anygpu::vulkan {

constexpr VkBufferUsageFlags kTensorUsage =
    VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
    VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
constexpr auto kSharedHandleType = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;

// A GPU that anygpu can use, before it is opened.
struct Adapter {
  // {free, total} bytes. Without the driver's help, free is the total less `reserved`.
  std::pair<uint64_t, uint64_t> memory_budget(uint64_t reserved) const;
  bool is_software() const { return type == VK_PHYSICAL_DEVICE_TYPE_CPU; }

  std::shared_ptr<const Instance> instance;
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  std::string name, driver;
  std::string uuid, driver_uuid;  // in hexadecimal; processes can share memory only where both agree
  bool can_share = false;
  VkPhysicalDeviceType type = VK_PHYSICAL_DEVICE_TYPE_OTHER;
  std::array<uint8_t, VK_UUID_SIZE> cache_id = {};
  std::vector<VkExtensionProperties> extensions;
  VkPhysicalDeviceMemoryProperties memory = {};
  Description description;
  uint32_t tensor_heaps = 0;  // a bit for each
  uint32_t queue_family = 0, timestamp_bits = 0;
  uint64_t max_allocation = 0;
  double nanoseconds_per_tick = 0;
  lang::Target target;
};

struct Adapters {
  // Each GPU once, discrete ones first. Software drivers count only where there is nothing else.
  std::vector<Adapter> usable;
  std::vector<std::string> rejections;  // each names a GPU and the reason
};

// Throws if Vulkan cannot start.
Adapters find_adapters();

}  // namespace anygpu::vulkan
