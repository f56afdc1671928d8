#pragma once

#include "vulkan/adapter.h"

namespace anygpu::vulkan {

// An opened GPU. It lives as long as the process, and so does everything made from it except memory.
struct Device {
  static constexpr uint32_t kMaxParameterBytes = 4096;

  explicit Device(const Adapter& adapter);

  const Adapter& adapter;
  VkDevice handle = VK_NULL_HANDLE;
  VkQueue queue = VK_NULL_HANDLE;
  DeviceApi vk;
  // Shared by all kernels: push constants, and one uniform buffer for longer lists of parameters.
  VkDescriptorSetLayout parameter_layout = VK_NULL_HANDLE;
  VkPipelineLayout layout = VK_NULL_HANDLE;
};

}  // namespace anygpu::vulkan
