#include "vulkan/adapter.h"

#include "queue/settings.h"
#include "vulkan/targets.h"

namespace anygpu::vulkan {
namespace {

VkPhysicalDeviceMemoryProperties query_memory(const Adapter& adapter, void* extension) {
  VkPhysicalDeviceMemoryProperties2 memory = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                              extension};
  adapter.instance->vk.GetPhysicalDeviceMemoryProperties2(adapter.handle, &memory);
  return memory.memoryProperties;
}

// An integrated GPU's heaps are all the computer's memory, and the one that it calls its own may be tiny.
uint32_t heaps_for_tensors(const VkPhysicalDeviceMemoryProperties& memory, bool is_integrated) {
  if (is_integrated) return (1U << memory.memoryHeapCount) - 1;
  const auto rank = [](const VkMemoryHeap& heap) {
    return std::pair(heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT, heap.size);
  };
  const VkMemoryHeap* heaps = memory.memoryHeaps;
  return 1U << (std::ranges::max_element(heaps, heaps + memory.memoryHeapCount, {}, rank) - heaps);
}

std::string hexadecimal(std::span<const uint8_t> bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const uint8_t byte : bytes) text += {kDigits[byte / 16], kDigits[byte % 16]};
  return text;
}

bool can_share(const Adapter& adapter) {
  if (!lists(adapter.extensions, VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME)) return false;
  const VkPhysicalDeviceExternalBufferInfo buffer = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_BUFFER_INFO,
      .usage = kTensorUsage,
      .handleType = kSharedHandleType};
  VkExternalBufferProperties offered = {VK_STRUCTURE_TYPE_EXTERNAL_BUFFER_PROPERTIES};
  adapter.instance->vk.GetPhysicalDeviceExternalBufferProperties(adapter.handle, &buffer, &offered);
  constexpr VkExternalMemoryFeatureFlags kNeeded =
      VK_EXTERNAL_MEMORY_FEATURE_EXPORTABLE_BIT | VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT;
  return (offered.externalMemoryProperties.externalMemoryFeatures & kNeeded) == kNeeded;
}

// Returns why the GPU cannot be used, or null.
const char* examine(Adapter& adapter) {
  const InstanceApi& vk = adapter.instance->vk;
  VkPhysicalDeviceProperties basics;
  vk.GetPhysicalDeviceProperties(adapter.handle, &basics);
  adapter.name = basics.deviceName;
  adapter.type = basics.deviceType;
  if (basics.apiVersion < VK_API_VERSION_1_2) return "its driver is older than Vulkan 1.2";
  adapter.extensions =
      enumerate<VkExtensionProperties>(vk.EnumerateDeviceExtensionProperties, adapter.handle, nullptr);
  const Description& gpu = adapter.description = {*adapter.instance, adapter.handle, adapter.extensions};
  const auto families =
      enumerate<VkQueueFamilyProperties>(vk.GetPhysicalDeviceQueueFamilyProperties, adapter.handle);
  const auto family = std::ranges::find_if(
      families, [](const auto& one) { return (one.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0; });
  if (family == families.end()) return "it has no compute queue";
  if (gpu.features12.bufferDeviceAddress == 0) return "its driver has no buffer device addresses";
  if (gpu.features12.timelineSemaphore == 0) return "its driver has no timeline semaphores";
  if (std::min(basics.limits.maxComputeWorkGroupInvocations, basics.limits.maxComputeWorkGroupSize[0]) < 256)
    return "its workgroups have under 256 threads";

  adapter.target = target_for(gpu);
  adapter.untried_features = untried_features(gpu);
  adapter.driver = std::string(gpu.properties12.driverName) + " " + gpu.properties12.driverInfo;
  adapter.uuid = hexadecimal(gpu.properties11.deviceUUID);
  adapter.driver_uuid = hexadecimal(gpu.properties11.driverUUID);
  adapter.can_share = can_share(adapter);
  std::ranges::copy(basics.pipelineCacheUUID, adapter.cache_id.begin());
  adapter.queue_family = family - families.begin();
  adapter.timestamp_bits = family->timestampValidBits;
  adapter.nanoseconds_per_tick = basics.limits.timestampPeriod;
  adapter.max_allocation = gpu.largest_allocation();
  adapter.memory = query_memory(adapter, nullptr);
  adapter.tensor_heaps = heaps_for_tensors(adapter.memory, gpu.is_integrated());
  return nullptr;
}

// MoltenVK gives one number to all the GPUs of a card. KosmicKrisp runs on Macs that have only one GPU.
bool are_one_gpu(const Description& a, const Description& b) {
  const auto same = [](const auto& first, const auto& second) {
    return std::ranges::equal(first, second) && std::ranges::any_of(first, std::identity());
  };
  const VkPhysicalDeviceVulkan11Properties &one = a.properties11, &other = b.properties11;
  const std::set drivers = {a.properties12.driverID, b.properties12.driverID};
  if (drivers == std::set{VK_DRIVER_ID_MOLTENVK}) return false;
  if (drivers == std::set{VK_DRIVER_ID_MOLTENVK, kKosmicKrisp}) return true;
  return same(one.deviceUUID, other.deviceUUID) ||
         (one.deviceLUIDValid != 0 && other.deviceLUIDValid != 0 && same(one.deviceLUID, other.deviceLUID));
}

// Of two drivers for one GPU, the lower is kept.
int driver_rank(const Adapter& adapter) {
  switch (adapter.description.properties12.driverID) {
    case VK_DRIVER_ID_MESA_RADV:
    case VK_DRIVER_ID_MOLTENVK:
    case VK_DRIVER_ID_NVIDIA_PROPRIETARY: return 0;
    case VK_DRIVER_ID_MESA_DOZEN: return 2;  // a layer over Direct3D
    default: return 1;
  }
}

}  // namespace

std::vector<Budget> Adapter::budgets() const {
  VkPhysicalDeviceMemoryBudgetPropertiesEXT stated = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  if (lists(extensions, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME)) query_memory(*this, &stated);
  std::vector<Budget> all;
  for (uint32_t heap = 0; heap < memory.memoryHeapCount; ++heap) {
    const uint64_t size = memory.memoryHeaps[heap].size, budget = stated.heapBudget[heap];
    all.push_back({budget != 0 ? std::min(size, budget) : size,
                   std::max<uint64_t>(stated.heapUsage[heap], (*heap_usage)[heap])});
  }
  return all;
}

std::pair<uint64_t, uint64_t> Adapter::memory_for_tensors() const {
  uint64_t unused = 0, total = 0;
  for (uint32_t heap = 0; const Budget& budget : budgets()) {
    if (!holds_tensors_in(heap++)) continue;
    unused += budget.unused_for_tensors();
    total += budget.granted;
  }
  return {std::min(unused, memory_limit()), std::min(total, memory_limit())};
}

uint64_t memory_limit() {
  static const uint64_t kLimit = queue::bytes_in("ANYGPU_MEMORY_LIMIT").value_or(UINT64_MAX);
  return kLimit;
}

Adapters find_adapters() {
  const auto instance = std::make_shared<const Instance>();
  Adapters found;
  std::vector<Adapter>& usable = found.usable;
  for (VkPhysicalDevice handle :
       enumerate<VkPhysicalDevice>(instance->vk.EnumeratePhysicalDevices, instance->handle)) {
    Adapter adapter = {.instance = instance, .handle = handle};
    if (const char* obstacle = examine(adapter)) {
      found.rejections.push_back(adapter.name + " cannot be used: " + obstacle);
      continue;
    }
    const auto twin = std::ranges::find_if(
        usable, [&](const Adapter& known) { return are_one_gpu(known.description, adapter.description); });
    if (twin == usable.end()) {
      usable.push_back(std::move(adapter));
    } else if (driver_rank(adapter) < driver_rank(*twin)) {
      *twin = std::move(adapter);
    }
  }
  // Programs that spread their work over all devices would wait for the CPU.
  if (!std::ranges::all_of(usable, &Adapter::is_software))
    std::erase_if(usable, std::mem_fn(&Adapter::is_software));
  std::ranges::stable_sort(usable, {}, [](const Adapter& adapter) {
    return adapter.type != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  });
  for (Adapter& adapter : usable)
    adapter.is_spare =
        usable[0].type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU && adapter.type != usable[0].type;
  return found;
}

}  // namespace anygpu::vulkan
