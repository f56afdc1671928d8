#pragma once

#include <cstddef>

#include "vulkan/device.h"

namespace anygpu::vulkan {

enum class Placement : uint8_t {
  Device,
  Host,        // mapped, and quick for the CPU to read
  Parameters,  // mapped, and quick for the GPU to read
};

// One allocation from the driver, with a buffer over all of it.
class Memory {
 public:
  Memory(const Device& device, uint64_t size, Placement placement);
  Memory(const Memory&) = delete;
  ~Memory() { release(); }

  VkBuffer buffer() const { return buffer_; }
  uint64_t address() const { return address_; }
  std::byte* mapped() const { return static_cast<std::byte*>(mapped_); }

 private:
  void allocate(Placement placement);
  void release();

  const Device& device_;
  VkBuffer buffer_ = VK_NULL_HANDLE;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
  uint64_t address_ = 0;
  void* mapped_ = nullptr;
};

}  // namespace anygpu::vulkan
