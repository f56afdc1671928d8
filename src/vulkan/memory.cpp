#include "vulkan/memory.h"

#include <random>

namespace anygpu::vulkan {
namespace {

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
                                kCoherent = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
                                kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;

bool has(const VkMemoryType& type, VkMemoryPropertyFlags flags) {
  return (type.propertyFlags & flags) == flags;
}

}  // namespace

std::vector<uint32_t> memory_types(const Adapter& adapter, uint32_t allowed, Placement placement) {
  VkMemoryPropertyFlags required = placement == Placement::Download ? kVisible : kVisible | kCoherent;
  if (holds_tensors(placement)) required = 0;
  const VkMemoryPropertyFlags preferred =
      placement == Placement::Host || placement == Placement::Download ? kCached : kLocal;
  const VkMemoryType* all = adapter.memory.memoryTypes;
  std::vector<uint32_t> types;
  for (uint32_t i = 0; i < adapter.memory.memoryTypeCount; ++i) {
    const bool is_ordinary = (all[i].propertyFlags & ~(kLocal | kVisible | kCoherent | kCached)) == 0;
    if ((allowed >> i & 1) != 0 && is_ordinary && has(all[i], required) &&
        (!holds_tensors(placement) || adapter.holds_tensors_in(all[i].heapIndex)))
      types.push_back(i);
  }
  // Drivers list their types best first.
  const auto prefer = [&](VkMemoryPropertyFlags flags, bool wanted = true) {
    std::ranges::stable_partition(types, [&](uint32_t i) { return has(all[i], flags) == wanted; });
  };
  if (holds_tensors(placement) && adapter.description.is_integrated()) {
    // The host can fill such memory itself, and the heap that an APU calls its own is often slower to use.
    prefer(kVisible | kCoherent);
    prefer(kLocal, false);
  } else {
    prefer(preferred);
  }
  return types;
}

Memory::Memory(const LogicalDevice& device, uint64_t size, Placement placement,
               const queue::MemoryHandle* theirs)
    : device_(device) {
  const bool is_shared = placement == Placement::Shared;
  if (is_shared && !device.adapter.can_share)
    throw std::runtime_error("the driver of " + device.adapter.name +
                             " cannot share memory between processes");
  constexpr VkBufferUsageFlags kParameterUsage =
      VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  const VkExternalMemoryBufferCreateInfo external = {VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO,
                                                     nullptr, kSharedHandleType};
  const VkBufferCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .pNext = is_shared ? &external : nullptr,
      .size = size,
      .usage = placement == Placement::Parameters ? kParameterUsage : kTensorUsage};
  check(device.vk.CreateBuffer(device.handle, &info, nullptr, &buffer_), "create a buffer");
  try {
    VkMemoryRequirements needs;
    device.vk.GetBufferMemoryRequirements(device.handle, buffer_, &needs);
    theirs != nullptr ? import_from(*theirs, needs.size) : allocate(needs, placement);
    bind(placement);
    if (is_shared && theirs == nullptr) export_as(size);
  } catch (...) {
    release();
    throw;
  }
}

void Memory::allocate(const VkMemoryRequirements& needs, Placement placement) {
  const VkExportMemoryAllocateInfo exported = {VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO, nullptr,
                                               kSharedHandleType};
  const std::vector<Budget> budgets = device_.adapter.budgets();
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (const uint32_t type : memory_types(device_.adapter, needs.memoryTypeBits, placement)) {
    // Past its budget, Metal loses the device and Windows pages. Parameters are few, and cannot be done
    // without.
    const Budget& budget = budgets[device_.adapter.memory.memoryTypes[type].heapIndex];
    const uint64_t room = holds_tensors(placement) ? budget.unused_for_tensors() : budget.unused();
    if (needs.size > room && placement != Placement::Parameters) continue;
    result = allocate_as(type, needs.size, placement == Placement::Shared ? &exported : nullptr);
    if (result == VK_SUCCESS) break;
  }
  check(result, "allocate memory");
}

// The buffer, the size and the type must be those of the export. The driver keeps the descriptor that it
// gets.
void Memory::import_from(const queue::MemoryHandle& theirs, uint64_t size) {
  descriptor_ = FileDescriptor::copy_of(theirs.descriptor);
  handle = theirs;
  handle.descriptor = descriptor_.number();
  FileDescriptor given = FileDescriptor::copy_of(theirs.descriptor);
  // Lavapipe reads a header from the file, whose position all processes have in common.
  const FileDescriptor turn = FileDescriptor::copy_of(theirs.descriptor);
  if (device_.adapter.is_software()) turn.lock();
  const VkImportMemoryFdInfoKHR imported = {VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR, nullptr,
                                            kSharedHandleType, given.number()};
  check(allocate_as(theirs.type, size, &imported), "open the memory of another process");
  given.disown();
}

void Memory::export_as(uint64_t bytes) {
  const VkMemoryGetFdInfoKHR info = {VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR, nullptr, memory_,
                                     kSharedHandleType};
  int number = -1;
  check(device_.vk.GetMemoryFdKHR(device_.handle, &info, &number), "share memory");
  const FileDescriptor inheritable(number);
  descriptor_ = FileDescriptor::copy_of(number);
  std::random_device entropy;
  handle = {descriptor_.number(), std::uniform_int_distribution<uint64_t>(1, INT64_MAX)(entropy), bytes,
            type_};
}

VkResult Memory::allocate_as(uint32_t type, uint64_t size, const void* sharing) {
  // Some drivers share only memory that is dedicated to one buffer, and all allow it.
  const VkMemoryDedicatedAllocateInfo dedicated = {
      .sType = VK_STRUCTURE_TYPE_MEMORY_DEDICATED_ALLOCATE_INFO, .pNext = sharing, .buffer = buffer_};
  const VkMemoryAllocateFlagsInfo flags = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                           .pNext = sharing != nullptr ? &dedicated : nullptr,
                                           .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, size, type};
  VkDeviceMemory memory = VK_NULL_HANDLE;
  const VkResult result = device_.vk.AllocateMemory(device_.handle, &info, nullptr, &memory);
  if (result != VK_SUCCESS) return result;
  memory_ = memory;
  type_ = type;
  size_ = size;
  (*device_.adapter.heap_usage)[this->type().heapIndex] += size;
  return result;
}

void Memory::bind(Placement placement) {
  const DeviceApi& vk = device_.vk;
  check(vk.BindBufferMemory(device_.handle, buffer_, memory_, 0), "bind memory");
  const auto map = [&](std::byte*& data) {
    check(vk.MapMemory(device_.handle, memory_, 0, VK_WHOLE_SIZE, 0, reinterpret_cast<void**>(&data)),
          "map memory");
  };
  if (!holds_tensors(placement)) map(mapped);
  if (placement == Placement::Device && device_.adapter.description.is_integrated() &&
      has(type(), kVisible | kCoherent))
    map(unified);
  is_quick_to_read = has(type(), kCached);
  const VkBufferDeviceAddressInfo query = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                           .buffer = buffer_};
  address = vk.GetBufferDeviceAddress(device_.handle, &query);
}

void Memory::refresh(uint64_t offset, uint64_t bytes) const {
  if (has(type(), kCoherent)) return;
  const VkMappedMemoryRange range = {VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, nullptr, memory_, offset, bytes};
  check(device_.vk.InvalidateMappedMemoryRanges(device_.handle, 1, &range), "read memory");
}

void Memory::release() {
  (*device_.adapter.heap_usage)[type().heapIndex] -= size_;
  device_.vk.DestroyBuffer(device_.handle, buffer_, nullptr);
  device_.vk.FreeMemory(device_.handle, memory_, nullptr);
}

}  // namespace anygpu::vulkan
