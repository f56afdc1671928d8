#pragma once

#include "queue/device.h"
#include "vulkan/file_descriptor.h"
#include "vulkan/logical_device.h"

namespace anygpu::vulkan {

using queue::Placement;

// The types of memory that can serve, of those that `allowed` has a bit for, best first.
std::vector<uint32_t> memory_types(const Adapter& adapter, uint32_t allowed, Placement placement);

// One allocation from the driver, with a buffer over all of it.
class Memory final : public queue::Memory {
 public:
  // With `theirs`, it is the Shared memory that another process has allocated.
  Memory(const LogicalDevice& device, uint64_t size, Placement placement,
         const queue::MemoryHandle* theirs = nullptr);
  Memory(const Memory&) = delete;
  ~Memory() override { release(); }

  VkBuffer buffer() const { return buffer_; }
  void refresh(uint64_t offset, uint64_t bytes) const override;

 private:
  void allocate(const VkMemoryRequirements& needs, Placement placement);
  void import_from(const queue::MemoryHandle& theirs, uint64_t size);
  void export_as(uint64_t bytes);
  // `sharing` says how the memory is exported or imported, if it is.
  VkResult allocate_as(uint32_t type, uint64_t size, const void* sharing);
  void bind(Placement placement);
  void release();
  const VkMemoryType& type() const { return device_.adapter.memory.memoryTypes[type_]; }

  const LogicalDevice& device_;
  VkBuffer buffer_ = VK_NULL_HANDLE;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
  uint32_t type_ = 0;
  uint64_t size_ = 0;
  FileDescriptor descriptor_;  // kept to pass on, since not every driver exports what it has imported
};

}  // namespace anygpu::vulkan
