#pragma once

#include "standard.h"
#include "vulkan/newer.h"

namespace anygpu::vulkan {

// clang-format off
#define ANYGPU_INSTANCE_FUNCTIONS(X) \
  X(CreateDevice) X(EnumerateDeviceExtensionProperties) X(EnumeratePhysicalDevices) X(GetDeviceProcAddr) \
  X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceProperties) \
  X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceQueueFamilyProperties) \
  X(GetPhysicalDeviceExternalBufferProperties) X(GetPhysicalDeviceCooperativeMatrixPropertiesKHR)

#define ANYGPU_DEVICE_FUNCTIONS(X) \
  X(AllocateCommandBuffers) X(AllocateDescriptorSets) X(AllocateMemory) X(BeginCommandBuffer) \
  X(BindBufferMemory) X(CmdBindDescriptorSets) X(CmdBindPipeline) X(CmdCopyBuffer) X(CmdDispatch) \
  X(CmdPipelineBarrier) X(CmdPushConstants) X(CmdResetQueryPool) X(CmdWriteTimestamp) X(CreateBuffer) \
  X(CreateCommandPool) X(CreateComputePipelines) X(CreateDescriptorPool) X(CreateDescriptorSetLayout) \
  X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateQueryPool) X(CreateSemaphore) X(CreateShaderModule) \
  X(DestroyBuffer) X(DestroyPipeline) X(DestroyPipelineCache) X(DestroyShaderModule) X(EndCommandBuffer) \
  X(CmdFillBuffer) X(FreeMemory) X(GetMemoryFdKHR) X(InvalidateMappedMemoryRanges) \
  X(GetBufferDeviceAddress) X(GetBufferMemoryRequirements) X(GetDeviceQueue) X(GetPipelineCacheData) \
  X(GetQueryPoolResults) X(GetSemaphoreCounterValue) X(MapMemory) X(QueueSubmit) X(UpdateDescriptorSets) \
  X(WaitSemaphores) X(CmdExecuteCommands) X(FreeCommandBuffers) X(DestroyDescriptorPool)
// clang-format on

#define ANYGPU_DECLARE(name) PFN_vk##name name = nullptr;
struct InstanceApi {
  ANYGPU_INSTANCE_FUNCTIONS(ANYGPU_DECLARE)
};
struct DeviceApi {
  ANYGPU_DEVICE_FUNCTIONS(ANYGPU_DECLARE)
};
#undef ANYGPU_DECLARE

// Throws unless `result` is a success. `action` completes "Vulkan could not ...".
void check(VkResult result, const char* action);

// Runs one of Vulkan's count-then-fill queries.
template <class T, class Query, class... Handles>
std::vector<T> enumerate(Query query, Handles... handles) {
  uint32_t count = 0;
  query(handles..., &count, nullptr);
  std::vector<T> items(count);
  query(handles..., &count, items.data());
  items.resize(count);
  return items;
}

bool lists(const std::vector<VkExtensionProperties>& extensions, const char* name);

struct Instance {
  // Opens the Vulkan loader. Throws if there is none, or if it finds no driver.
  Instance();

  VkInstance handle = VK_NULL_HANDLE;
  PFN_vkGetInstanceProcAddr lookup = nullptr;
  InstanceApi vk;
};

// Opens the system's Vulkan loader for good, or throws. Start Vulkan while this object lives.
class Loader {
 public:
  Loader();
  Loader(const Loader&) = delete;
  ~Loader();

  // vkGetInstanceProcAddr
  void* entry() const { return entry_; }

 private:
  void* entry_ = nullptr;
  [[maybe_unused]] bool added_drivers_ = false;  // never on Windows
};

}  // namespace anygpu::vulkan
