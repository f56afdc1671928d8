#include "vulkan/api.h"

#include "queue/device.h"

namespace anygpu::vulkan {
namespace {

std::string describe(VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY: return "the host is out of memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: return "the GPU is out of memory";
    case VK_ERROR_DEVICE_LOST: return "the device was lost, and the process must be restarted to use it";
    case VK_ERROR_TOO_MANY_OBJECTS: return "the process has too many open files or allocations";
    case VK_ERROR_INVALID_EXTERNAL_HANDLE: return "the driver refuses its handle";
    case VK_ERROR_INCOMPATIBLE_DRIVER: return "no driver is installed";
    default: return "error " + std::to_string(result);
  }
}

}  // namespace

void check(VkResult result, const char* action) {
  if (result >= VK_SUCCESS) return;
  const std::string message = std::string("Vulkan could not ") + action + ": " + describe(result);
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
    throw queue::OutOfMemory(message);
  throw std::runtime_error(message);
}

bool lists(const std::vector<VkExtensionProperties>& extensions, const char* name) {
  return std::ranges::any_of(
      extensions, [&](const auto& extension) { return std::strcmp(extension.extensionName, name) == 0; });
}

Instance::Instance() {
  const Loader loader;
  lookup = reinterpret_cast<PFN_vkGetInstanceProcAddr>(loader.entry());
  const auto list_extensions = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      lookup(nullptr, "vkEnumerateInstanceExtensionProperties"));
  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;  // reveals MoltenVK
  const bool portable = lists(enumerate<VkExtensionProperties>(list_extensions, nullptr), portability);
  const VkApplicationInfo application = {
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "anygpu", .apiVersion = VK_API_VERSION_1_2};
  const VkInstanceCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
      .flags = portable ? VkInstanceCreateFlags{VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR} : 0,
      .pApplicationInfo = &application,
      .enabledExtensionCount = portable ? 1U : 0U,
      .ppEnabledExtensionNames = &portability};
  check(reinterpret_cast<PFN_vkCreateInstance>(lookup(nullptr, "vkCreateInstance"))(&info, nullptr, &handle),
        "start");
#define ANYGPU_LOAD(name) vk.name = reinterpret_cast<PFN_vk##name>(lookup(handle, "vk" #name));
  ANYGPU_INSTANCE_FUNCTIONS(ANYGPU_LOAD)
#undef ANYGPU_LOAD
}

}  // namespace anygpu::vulkan
