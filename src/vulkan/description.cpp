#include "vulkan/description.h"

namespace anygpu::vulkan {

Description::Description(const Instance& instance, VkPhysicalDevice handle,
                         const std::vector<VkExtensionProperties>& extensions) {
  void** next = &properties.pNext;
  const auto chain = [&](auto& part, const char* extension = nullptr) {
    if (extension != nullptr && !lists(extensions, extension)) return;
    *next = &part;
    next = &part.pNext;
  };
  chain(properties11);
  chain(properties12);
  chain(subgroup_sizes, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
  chain(nvidia, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME);
  chain(amd, VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME);
  chain(dot_products, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
  chain(buffers, VK_KHR_MAINTENANCE_4_EXTENSION_NAME);
  instance.vk.GetPhysicalDeviceProperties2(handle, &properties);

  next = &features.pNext;
  chain(features11);
  chain(features12);
  chain(subgroups, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
  chain(matrices, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  chain(atomics, VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME);
  chain(bfloat, VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
  chain(float_dots, VK_VALVE_SHADER_MIXED_FLOAT_DOT_PRODUCT_EXTENSION_NAME);
  instance.vk.GetPhysicalDeviceFeatures2(handle, &features);

  if (!matrices.cooperativeMatrix) return;
  uint32_t count = 0;
  instance.vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR(handle, &count, nullptr);
  matrix_shapes.resize(count, {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
  instance.vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR(handle, &count, matrix_shapes.data());
}

// Kernels index with 32 bits, and the pool asks for multiples of 2 MiB. AMD's own drivers take no buffer over
// 2 GiB, and the older ones have no way to say so.
uint64_t Description::largest_allocation() const {
  const bool is_amds = properties12.driverID == VK_DRIVER_ID_AMD_PROPRIETARY ||
                       properties12.driverID == VK_DRIVER_ID_AMD_OPEN_SOURCE;
  const uint64_t unstated = is_amds ? uint64_t{2} << 30 : UINT64_MAX;
  const uint64_t buffer = buffers.maxBufferSize != 0 ? buffers.maxBufferSize : unstated;
  return std::min<uint64_t>({properties11.maxMemoryAllocationSize, buffer, UINT32_MAX}) >> 21 << 21;
}

}  // namespace anygpu::vulkan
