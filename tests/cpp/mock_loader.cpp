// Stands in for the Vulkan loader, and passes calls on to the real one, with the faults that a test asks for.
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string_view>

namespace {

// Variables are read at each call, so that a test can change them as it goes.
const char* asked(const char* variable) { return std::getenv(variable); }

template <auto mock>
PFN_vkVoidFunction& real() {
  static PFN_vkVoidFunction function = nullptr;
  return function;
}

template <auto mock, class... Arguments>
auto pass_on(Arguments... arguments) {
  return reinterpret_cast<decltype(mock)>(real<mock>())(arguments...);
}

bool fails(std::string_view name) {
  return asked("MOCK_LOSE_AT") != nullptr && name == asked("MOCK_LOSE_AT");
}

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* batches, VkFence fence) {
  return fails("submit") ? VK_ERROR_DEVICE_LOST : pass_on<submit>(queue, count, batches, fence);
}

VkResult poll(VkDevice device, VkSemaphore semaphore, uint64_t* value) {
  return fails("wait") ? VK_ERROR_DEVICE_LOST : pass_on<poll>(device, semaphore, value);
}

std::map<VkDeviceMemory, uint64_t> allocations;

VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks* callbacks,
                  VkDeviceMemory* memory) {
  uint64_t total = info->allocationSize;
  for (const auto& [handle, size] : allocations) total += size;
  if (const char* limit = asked("MOCK_MEMORY"); limit != nullptr && total > std::stoull(limit))
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  const VkResult result = pass_on<allocate>(device, info, callbacks, memory);
  if (result == VK_SUCCESS) allocations[*memory] = info->allocationSize;
  return result;
}

void release(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks* callbacks) {
  allocations.erase(memory);
  pass_on<release>(device, memory, callbacks);
}

VkResult list_devices(VkInstance instance, uint32_t* count, VkPhysicalDevice* devices) {
  if (asked("MOCK_TWINS") == nullptr) return pass_on<list_devices>(instance, count, devices);
  *count = 2;
  if (devices == nullptr) return VK_SUCCESS;
  uint32_t one = 1;
  pass_on<list_devices>(instance, &one, devices);
  devices[1] = devices[0];
  return VK_SUCCESS;
}

void describe(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  pass_on<describe>(device, properties);
  if (asked("MOCK_OTHER_DRIVER") != nullptr) properties->pipelineCacheUUID[0] ^= 1;
}

VkResult add_shader(VkDevice device, const VkShaderModuleCreateInfo* info,
                    const VkAllocationCallbacks* callbacks, VkShaderModule* shader) {
  static int count = 0;
  if (const char* folder = asked("MOCK_KEEP_SHADERS")) {
    std::ofstream(std::filesystem::path(folder) / (std::to_string(count++) + ".spv"), std::ios::binary)
        .write(reinterpret_cast<const char*>(info->pCode), static_cast<std::streamsize>(info->codeSize));
  }
  return pass_on<add_shader>(device, info, callbacks, shader);
}

template <auto mock>
PFN_vkVoidFunction replace(PFN_vkVoidFunction function) {
  real<mock>() = function;
  return reinterpret_cast<PFN_vkVoidFunction>(mock);
}

PFN_vkVoidFunction find_for_device(VkDevice device, const char* text) {
  const PFN_vkVoidFunction function = pass_on<find_for_device>(device, text);
  const std::string_view name = text;
  if (name == "vkQueueSubmit") return replace<submit>(function);
  if (name == "vkGetSemaphoreCounterValue") return replace<poll>(function);
  if (name == "vkAllocateMemory") return replace<allocate>(function);
  if (name == "vkFreeMemory") return replace<release>(function);
  if (name == "vkCreateShaderModule") return replace<add_shader>(function);
  return function;
}

}  // namespace

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* text) {
  static const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      dlsym(dlopen(asked("MOCK_REAL_LOADER"), RTLD_NOW | RTLD_LOCAL), "vkGetInstanceProcAddr"));
  const PFN_vkVoidFunction function = find(instance, text);
  const std::string_view name = text;
  if (name == "vkGetDeviceProcAddr") return replace<find_for_device>(function);
  if (name == "vkEnumeratePhysicalDevices") return replace<list_devices>(function);
  if (name == "vkGetPhysicalDeviceProperties") return replace<describe>(function);
  return function;
}
