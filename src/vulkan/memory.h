#pragma once

#include "queue/device.h"
#include "vulkan/logical_device.h"

namespace anygpu::vulkan {

using queue::Placement;

// The types of memory that can serve, of those that `allowed` has a bit for, best first.
std::vector<uint32_t> memory_types(const Adapter& adapter, uint32_t allowed, Placement placement);

// One allocation from the driver, with a buffer over all of it.
class Memory final : public queue::Memory {
 public:
  Memory(const LogicalDevice& device, uint64_t size, Placement placement);
  Memory(const Memory&) = delete;
  ~Memory() override { release(); }

  VkBuffer buffer() const { return buffer_; }
  void refresh(uint64_t offset, uint64_t bytes) const override;

 private:
  void allocate(Placement placement);
  void release();

  const LogicalDevice& device_;
  VkBuffer buffer_ = VK_NULL_HANDLE;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
  VkMemoryType type_ = {};
  uint64_t size_ = 0;
};

}  // namespace anygpu::vulkan
