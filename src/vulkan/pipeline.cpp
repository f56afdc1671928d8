#include "vulkan/pipeline.h"

namespace anygpu::vulkan {

Pipeline build_pipeline(const Device& device, DiskCache& disk, std::span<const uint32_t> spirv,
                        bool full_subgroups) {
  const DeviceApi& vk = device.vk;
  std::string key(reinterpret_cast<const char*>(spirv.data()), spirv.size_bytes());
  key.append(device.adapter.cache_id.begin(), device.adapter.cache_id.end());
  std::string saved = disk.read(key);
  Pipeline pipeline = {VK_NULL_HANDLE, !saved.empty()};

  const VkPipelineCacheCreateInfo cache_info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                                .initialDataSize = saved.size(),
                                                .pInitialData = saved.data()};
  const VkShaderModuleCreateInfo module_info = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                                .codeSize = spirv.size_bytes(),
                                                .pCode = spirv.data()};
  VkComputePipelineCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                .pName = "main"},
                                      .layout = device.layout};
  if (full_subgroups) info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  VkPipelineCache cache = VK_NULL_HANDLE;
  VkResult result = vk.CreatePipelineCache(device.handle, &cache_info, nullptr, &cache);
  if (result == VK_SUCCESS)
    result = vk.CreateShaderModule(device.handle, &module_info, nullptr, &info.stage.module);
  if (result == VK_SUCCESS)
    result = vk.CreateComputePipelines(device.handle, cache, 1, &info, nullptr, &pipeline.handle);
  if (result == VK_SUCCESS && !pipeline.was_on_disk) {
    size_t size = 0;
    vk.GetPipelineCacheData(device.handle, cache, &size, nullptr);
    saved.resize(size);
    if (vk.GetPipelineCacheData(device.handle, cache, &size, saved.data()) == VK_SUCCESS)
      disk.write(key, {saved.data(), size});
  }
  vk.DestroyShaderModule(device.handle, info.stage.module, nullptr);
  vk.DestroyPipelineCache(device.handle, cache, nullptr);
  check(result, "compile a kernel");
  return pipeline;
}

}  // namespace anygpu::vulkan
