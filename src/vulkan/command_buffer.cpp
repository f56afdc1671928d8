#include "vulkan/command_buffer.h"

namespace anygpu::vulkan {

CommandBuffer::CommandBuffer(const LogicalDevice& device, VkCommandPool pool, VkCommandBufferLevel level,
                             uint32_t parameter_space)
    : device_(device), pool_(pool), level_(level), parameter_space_(parameter_space) {
  const VkCommandBufferAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = pool,
                                            .level = level,
                                            .commandBufferCount = 1};
  check(device.vk.AllocateCommandBuffers(device.handle, &info, &handle_), "allocate a command buffer");
}

CommandBuffer::~CommandBuffer() {
  device_.vk.FreeCommandBuffers(device_.handle, pool_, 1, &handle_);
  device_.vk.DestroyDescriptorPool(device_.handle, descriptor_pool_, nullptr);
}

void CommandBuffer::begin() {
  const bool is_primary = level_ == VK_COMMAND_BUFFER_LEVEL_PRIMARY;
  const VkCommandBufferInheritanceInfo nothing = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_INHERITANCE_INFO};
  const VkCommandBufferUsageFlags usage =
      is_primary ? VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT : VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT;
  const VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                         .flags = usage,
                                         .pInheritanceInfo = is_primary ? nullptr : &nothing};
  check(device_.vk.BeginCommandBuffer(handle_, &info), "begin a command buffer");
  bound_ = VK_NULL_HANDLE;
  parameter_bytes_ = 0;
}

void CommandBuffer::allocate_parameters() {
  const DeviceApi& vk = device_.vk;
  parameters_ = std::make_unique<Memory>(device_, parameter_space_, Placement::Parameters);
  const VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, 1};
  const VkDescriptorPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                           .maxSets = 1,
                                           .poolSizeCount = 1,
                                           .pPoolSizes = &size};
  check(vk.CreateDescriptorPool(device_.handle, &pool, nullptr, &descriptor_pool_),
        "create a descriptor pool");
  const VkDescriptorSetAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                            .descriptorPool = descriptor_pool_,
                                            .descriptorSetCount = 1,
                                            .pSetLayouts = &device_.parameter_layout};
  check(vk.AllocateDescriptorSets(device_.handle, &info, &parameter_set_), "allocate a descriptor set");
  const VkDescriptorBufferInfo buffer = {parameters_->buffer(), 0, queue::Device::kMostParameterBytes};
  const VkWriteDescriptorSet write = {.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                      .dstSet = parameter_set_,
                                      .descriptorCount = 1,
                                      .descriptorType = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
                                      .pBufferInfo = &buffer};
  vk.UpdateDescriptorSets(device_.handle, 1, &write, 0, nullptr);
}

void CommandBuffer::dispatch(const Pipeline& pipeline, std::span<const uint32_t> parameters,
                             uint32_t groups) {
  const DeviceApi& vk = device_.vk;
  if (const uint32_t bytes = queue::Device::space_for(parameters.size(), device_.adapter.target)) {
    if (parameter_set_ == VK_NULL_HANDLE) allocate_parameters();
    std::memcpy(parameters_->mapped + parameter_bytes_, parameters.data(), parameters.size_bytes());
    vk.CmdBindDescriptorSets(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, device_.layout, 0, 1, &parameter_set_,
                             1, &parameter_bytes_);
    parameter_bytes_ += bytes;
  } else {
    vk.CmdPushConstants(handle_, device_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, parameters.size_bytes(),
                        parameters.data());
  }
  if (pipeline.handle() != bound_)
    vk.CmdBindPipeline(handle_, VK_PIPELINE_BIND_POINT_COMPUTE, bound_ = pipeline.handle());
  vk.CmdDispatch(handle_, groups, 1, 1);
}

void CommandBuffer::barrier(VkPipelineStageFlags later_stages, VkAccessFlags later_access) {
  const VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, kWrites, later_access};
  device_.vk.CmdPipelineBarrier(handle_, kStages, later_stages, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void CommandBuffer::run(const CommandBuffer& secondary) {
  device_.vk.CmdExecuteCommands(handle_, 1, &secondary.handle_);
  bound_ = VK_NULL_HANDLE;
}

}  // namespace anygpu::vulkan
