#pragma once

#include <span>

#include "vulkan/device.h"
#include "vulkan/disk_cache.h"

namespace anygpu::vulkan {

struct Pipeline {
  VkPipeline handle;
  bool was_on_disk;
};

Pipeline build_pipeline(const Device& device, DiskCache& disk, std::span<const uint32_t> spirv,
                        bool full_subgroups);

}  // namespace anygpu::vulkan
