#pragma once

#include "vulkan/adapter.h"

namespace anygpu::vulkan {

// An opened GPU. It and all that is made from it, but for memory and pipelines, live as long as the process.
struct LogicalDevice {
  explicit LogicalDevice(const Adapter& adapter);

  const Adapter& adapter;
  VkDevice handle = VK_NULL_HANDLE;
  VkQueue queue = VK_NULL_HANDLE;
  DeviceApi vk;
  // Shared by all kernels: push constants, and one uniform buffer for longer lists of parameters.
  VkDescriptorSetLayout parameter_layout = VK_NULL_HANDLE;
  VkPipelineLayout layout = VK_NULL_HANDLE;
};

}  // namespace anygpu::vulkan
