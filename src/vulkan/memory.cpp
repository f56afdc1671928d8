#include "vulkan/memory.h"

namespace anygpu::vulkan {
namespace {

uint32_t memory_type(const Adapter& adapter, uint32_t allowed, Placement placement) {
  constexpr VkMemoryPropertyFlags kMapped =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const VkMemoryPropertyFlags required = placement == Placement::Device ? 0 : kMapped;
  const VkMemoryPropertyFlags preferred =
      placement == Placement::Host ? VK_MEMORY_PROPERTY_HOST_CACHED_BIT : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  // Drivers list their types best first.
  for (const VkMemoryPropertyFlags wanted : {required | preferred, required}) {
    for (uint32_t i = 0; i < adapter.memory.memoryTypeCount; ++i) {
      if ((allowed >> i & 1) != 0 && (adapter.memory.memoryTypes[i].propertyFlags & wanted) == wanted)
        return i;
    }
  }
  throw std::runtime_error("the Vulkan driver has no suitable type of memory");
}

}  // namespace

Memory::Memory(const Device& device, uint64_t size, Placement placement) : device_(device) {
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
  const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                     memory_type(device_.adapter, needs.memoryTypeBits, placement)};
  check(vk.AllocateMemory(device_.handle, &info, nullptr, &memory_), "allocate memory");
  check(vk.BindBufferMemory(device_.handle, buffer_, memory_, 0), "bind memory");
  if (placement != Placement::Device)
    check(vk.MapMemory(device_.handle, memory_, 0, VK_WHOLE_SIZE, 0, &mapped_), "map memory");
  const VkBufferDeviceAddressInfo query = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                           .buffer = buffer_};
  address_ = vk.GetBufferDeviceAddress(device_.handle, &query);
}

void Memory::release() {
  device_.vk.DestroyBuffer(device_.handle, buffer_, nullptr);
  device_.vk.FreeMemory(device_.handle, memory_, nullptr);
}

}  // namespace anygpu::vulkan
