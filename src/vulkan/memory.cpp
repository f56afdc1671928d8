#include "vulkan/memory.h"

namespace anygpu::vulkan {

std::vector<uint32_t> memory_types(const Adapter& adapter, uint32_t allowed, Placement placement) {
  constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                  kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
                                  kCoherent = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
                                  kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  VkMemoryPropertyFlags required = placement == Placement::Download ? kVisible : kVisible | kCoherent;
  if (placement == Placement::Device) required = 0;
  const VkMemoryPropertyFlags preferred =
      placement == Placement::Host || placement == Placement::Download ? kCached : kLocal;
  const VkMemoryType* all = adapter.memory.memoryTypes;
  std::vector<uint32_t> types;
  for (uint32_t i = 0; i < adapter.memory.memoryTypeCount; ++i) {
    const bool is_ordinary = (all[i].propertyFlags & ~(kLocal | kVisible | kCoherent | kCached)) == 0;
    if ((allowed >> i & 1) != 0 && is_ordinary && (all[i].propertyFlags & required) == required &&
        (placement != Placement::Device || (adapter.tensor_heaps >> all[i].heapIndex & 1) != 0))
      types.push_back(i);
  }
  // Drivers list their types best first.
  std::ranges::stable_partition(types, [&](uint32_t i) { return (all[i].propertyFlags & preferred) != 0; });
  return types;
}

Memory::Memory(const LogicalDevice& device, uint64_t size, Placement placement) : device_(device) {
  constexpr VkBufferUsageFlags kTensors = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                          VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  const VkBufferUsageFlags usage =
      placement == Placement::Parameters ? VkBufferUsageFlags{VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT} : kTensors;
  const VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                   .size = size,
                                   .usage = usage | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  check(device.vk.CreateBuffer(device.handle, &info, nullptr, &buffer_), "create a buffer");
  try {
    allocate(placement);
  } catch (...) {
    release();
    throw;
  }
}

void Memory::allocate(Placement placement) {
  const DeviceApi& vk = device_.vk;
  VkMemoryRequirements needs;
  vk.GetBufferMemoryRequirements(device_.handle, buffer_, &needs);
  const VkMemoryAllocateFlagsInfo flags = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                           .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkPhysicalDeviceMemoryProperties& memory = device_.adapter.memory;
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (const uint32_t index : memory_types(device_.adapter, needs.memoryTypeBits, placement)) {
    type_ = memory.memoryTypes[index];
    if (device_.heap_usage[type_.heapIndex] + needs.size > memory.memoryHeaps[type_.heapIndex].size) continue;
    const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, index};
    result = vk.AllocateMemory(device_.handle, &info, nullptr, &memory_);
    if (result == VK_SUCCESS) break;
    memory_ = VK_NULL_HANDLE;
  }
  check(result, "allocate memory");
  device_.heap_usage[type_.heapIndex] += size_ = needs.size;
  check(vk.BindBufferMemory(device_.handle, buffer_, memory_, 0), "bind memory");
  if (placement != Placement::Device)
    check(vk.MapMemory(device_.handle, memory_, 0, VK_WHOLE_SIZE, 0, reinterpret_cast<void**>(&mapped)),
          "map memory");
  const VkBufferDeviceAddressInfo query = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                           .buffer = buffer_};
  address = vk.GetBufferDeviceAddress(device_.handle, &query);
}

void Memory::refresh(uint64_t offset, uint64_t bytes) const {
  if ((type_.propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) != 0) return;
  const VkMappedMemoryRange range = {VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, nullptr, memory_, offset, bytes};
  check(device_.vk.InvalidateMappedMemoryRanges(device_.handle, 1, &range), "read memory");
}

void Memory::release() {
  device_.heap_usage[type_.heapIndex] -= size_;
  device_.vk.DestroyBuffer(device_.handle, buffer_, nullptr);
  device_.vk.FreeMemory(device_.handle, memory_, nullptr);
}

}  // namespace anygpu::vulkan
