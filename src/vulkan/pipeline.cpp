#include "vulkan/pipeline.h"

#include "lang/passes/passes.h"
#include "lang/printers.h"

namespace anygpu::vulkan {

Pipeline::Pipeline(const LogicalDevice& device, DiskCache& disk, const lang::Program& program,
                   const lang::Target& target)
    : device_(device) {
  const DeviceApi& vk = device.vk;
  const std::vector<uint32_t> words = lang::print_spirv(lang::optimized(program), target);
  const std::span spirv(words);
  std::string key(reinterpret_cast<const char*>(spirv.data()), spirv.size_bytes());
  key.append(device.adapter.cache_id.begin(), device.adapter.cache_id.end());
  std::string saved = disk.read(key);
  was_on_disk_ = !saved.empty();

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
  // Shuffles work at any size, so the compiler may pick one that does not spill. Matrices need one size.
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size = {
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr,
      target.subgroup_size};
  const VkShaderStageFlags sized_stages =
      device.adapter.description.subgroup_sizes.requiredSubgroupSizeStages;
  if (program.has_subgroups) info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  if (program.has_subgroups && program.matrices == 0)
    info.stage.flags |= VK_PIPELINE_SHADER_STAGE_CREATE_ALLOW_VARYING_SUBGROUP_SIZE_BIT;
  if (program.matrices != 0 && (sized_stages & VK_SHADER_STAGE_COMPUTE_BIT) != 0) info.stage.pNext = &size;
  VkPipelineCache cache = VK_NULL_HANDLE;
  VkResult result = vk.CreatePipelineCache(device.handle, &cache_info, nullptr, &cache);
  if (result == VK_SUCCESS)
    result = vk.CreateShaderModule(device.handle, &module_info, nullptr, &info.stage.module);
  if (result == VK_SUCCESS)
    result = vk.CreateComputePipelines(device.handle, cache, 1, &info, nullptr, &handle_);
  if (result == VK_SUCCESS && !was_on_disk_) {
    size_t bytes = 0;
    vk.GetPipelineCacheData(device.handle, cache, &bytes, nullptr);
    saved.resize(bytes);
    if (vk.GetPipelineCacheData(device.handle, cache, &bytes, saved.data()) == VK_SUCCESS)
      disk.write(key, {saved.data(), bytes});
  }
  vk.DestroyShaderModule(device.handle, info.stage.module, nullptr);
  vk.DestroyPipelineCache(device.handle, cache, nullptr);
  check(result, "compile a kernel");
}

queue::FuturePipeline Compiler::start(lang::Program program, const lang::Target& target, bool caches,
                                      queue::Need need) {
  Lane& lane = need == queue::Need::Now ? for_now_ : for_later_;
  const auto compile = [this, &lane, target, caches, turn = lane.started](lang::Program code) {
    std::unique_lock lock(mutex_);
    progress_.wait(lock, [&] { return turn < lane.finished + lane.width; });
    lock.unlock();
    const auto pass_on = [&](void*) {
      const std::scoped_lock again(mutex_);
      ++lane.finished;
      progress_.notify_all();
    };
    const std::unique_ptr<void, decltype(pass_on)> at_the_end(this, pass_on);
    auto pipeline = std::make_unique<Pipeline>(device_, caches ? disk_ : nowhere_, code, target);
    cache_hits_ += pipeline->was_on_disk() ? 1 : 0;
    return std::unique_ptr<queue::Pipeline>(std::move(pipeline));
  };
  // The arguments live as long as the future, unless they are moved out.
  queue::FuturePipeline pipeline = std::async(std::launch::async, compile, std::move(program));
  ++lane.started;
  return pipeline;
}

}  // namespace anygpu::vulkan
