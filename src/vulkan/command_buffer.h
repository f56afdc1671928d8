#pragma once

#include "vulkan/memory.h"
#include "vulkan/pipeline.h"

namespace anygpu::vulkan {

constexpr VkPipelineStageFlags kStages =
    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
constexpr VkAccessFlags kReads = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;

// Vulkan's, with the memory for parameters that are too long to be inline. A primary one is submitted once
// after each `begin`, and a secondary one may run in any number of those.
class CommandBuffer final : public queue::Commands {
 public:
  CommandBuffer(const LogicalDevice& device, VkCommandPool pool, VkCommandBufferLevel level,
                uint32_t parameter_space);
  CommandBuffer(const CommandBuffer&) = delete;
  ~CommandBuffer() override;

  VkCommandBuffer handle() const { return handle_; }
  void begin();
  void dispatch(const Pipeline& pipeline, std::span<const uint32_t> parameters, uint32_t groups);
  void barrier(VkPipelineStageFlags later_stages = kStages, VkAccessFlags later_access = kReads | kWrites);
  void run(const CommandBuffer& secondary);

 private:
  void allocate_parameters();

  const LogicalDevice& device_;
  VkCommandPool pool_;
  VkCommandBufferLevel level_;
  VkCommandBuffer handle_ = VK_NULL_HANDLE;
  VkPipeline bound_ = VK_NULL_HANDLE;
  uint32_t parameter_space_, parameter_bytes_ = 0;
  std::unique_ptr<Memory> parameters_;
  VkDescriptorPool descriptor_pool_ = VK_NULL_HANDLE;
  VkDescriptorSet parameter_set_ = VK_NULL_HANDLE;
};

}  // namespace anygpu::vulkan
