#include "vulkan/commands.h"

#include <chrono>
#include <cstring>

namespace anygpu::vulkan {
namespace {

// The host may run this far ahead of the GPU.
constexpr uint32_t kMaxBatches = 64;
constexpr uint32_t kParameterSpace = 64 * 1024;
constexpr uint32_t kUniformAlignment = 256;  // the most that Vulkan lets a driver ask for
constexpr VkPipelineStageFlags kStages =
    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
constexpr VkAccessFlags kReads = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;

}  // namespace

Commands::Commands(const Device& device) : device_(device), vk_(device.vk) {
  const VkCommandPoolCreateInfo commands = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                            .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                            .queueFamilyIndex = device.adapter.queue_family};
  check(vk_.CreateCommandPool(device.handle, &commands, nullptr, &command_pool_), "create a command pool");
  const VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, kMaxBatches};
  const VkDescriptorPoolCreateInfo descriptors = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                                  .maxSets = kMaxBatches,
                                                  .poolSizeCount = 1,
                                                  .pPoolSizes = &size};
  check(vk_.CreateDescriptorPool(device.handle, &descriptors, nullptr, &descriptor_pool_),
        "create a descriptor pool");
  const VkSemaphoreTypeCreateInfo type = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo semaphore = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
  check(vk_.CreateSemaphore(device.handle, &semaphore, nullptr, &timeline_), "create a semaphore");
}

// Once work has been lost, no later result can be trusted.
void Commands::check_work(VkResult result, const char* action) const {
  if (result < VK_SUCCESS) is_lost_ = true;
  check(is_lost_ ? VK_ERROR_DEVICE_LOST : result, action);
}

VkCommandBuffer Commands::recording() {
  if (is_lost_) check(VK_ERROR_DEVICE_LOST, "take work");
  if (open_) return batches_.back().commands;
  Batch batch;
  if (batches_.size() == kMaxBatches) wait(batches_.front().serial);
  if (!batches_.empty() && is_done(batches_.front().serial)) {
    batch = std::move(batches_.front());
    batches_.pop_front();
  } else {
    const VkCommandBufferAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                              .commandPool = command_pool_,
                                              .commandBufferCount = 1};
    check(vk_.AllocateCommandBuffers(device_.handle, &info, &batch.commands), "allocate a command buffer");
  }
  const VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                          .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check(vk_.BeginCommandBuffer(batch.commands, &begin), "begin a command buffer");
  batch.serial = submitted_ + 1;
  open_ = true;
  bound_ = VK_NULL_HANDLE;
  parameter_bytes_ = 0;
  return batches_.emplace_back(std::move(batch)).commands;
}

void Commands::bind_long_parameters(std::span<const uint32_t> parameters) {
  if (parameters.size_bytes() > Device::kMaxParameterBytes)
    throw lang::Unsupported("the operation has too many axes and operands");
  if (parameter_bytes_ + Device::kMaxParameterBytes > kParameterSpace) submit();
  recording();
  Batch& batch = batches_.back();
  if (batch.parameter_set == VK_NULL_HANDLE) {
    batch.parameters = std::make_unique<Memory>(device_, kParameterSpace, Placement::Parameters);
    const VkDescriptorSetAllocateInfo info = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                              .descriptorPool = descriptor_pool_,
                                              .descriptorSetCount = 1,
                                              .pSetLayouts = &device_.parameter_layout};
    check(vk_.AllocateDescriptorSets(device_.handle, &info, &batch.parameter_set),
          "allocate a descriptor set");
    const VkDescriptorBufferInfo buffer = {batch.parameters->buffer(), 0, Device::kMaxParameterBytes};
    const VkWriteDescriptorSet write = {.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                        .dstSet = batch.parameter_set,
                                        .descriptorCount = 1,
                                        .descriptorType = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
                                        .pBufferInfo = &buffer};
    vk_.UpdateDescriptorSets(device_.handle, 1, &write, 0, nullptr);
  }
  std::memcpy(batch.parameters->mapped() + parameter_bytes_, parameters.data(), parameters.size_bytes());
  vk_.CmdBindDescriptorSets(batch.commands, VK_PIPELINE_BIND_POINT_COMPUTE, device_.layout, 0, 1,
                            &batch.parameter_set, 1, &parameter_bytes_);
  parameter_bytes_ +=
      (parameters.size_bytes() + kUniformAlignment - 1) / kUniformAlignment * kUniformAlignment;
}

void Commands::dispatch(VkPipeline pipeline, std::span<const uint32_t> parameters, uint32_t groups) {
  if (parameters.size() > device_.adapter.target.inline_parameters) {
    bind_long_parameters(parameters);
  } else {
    vk_.CmdPushConstants(recording(), device_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, parameters.size_bytes(),
                         parameters.data());
  }
  if (pipeline != bound_) vk_.CmdBindPipeline(recording(), VK_PIPELINE_BIND_POINT_COMPUTE, bound_ = pipeline);
  vk_.CmdDispatch(recording(), groups, 1, 1);
}

void Commands::copy(Location to, Location from, uint64_t bytes) {
  const VkBufferCopy region = {from.offset, to.offset, bytes};
  vk_.CmdCopyBuffer(recording(), from.memory->buffer(), to.memory->buffer(), 1, &region);
}

void Commands::memory_barrier(VkPipelineStageFlags later_stages, VkAccessFlags later_access) {
  const VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, kWrites, later_access};
  vk_.CmdPipelineBarrier(recording(), kStages, later_stages, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void Commands::barrier() { memory_barrier(kStages, kReads | kWrites); }

VkQueryPool Commands::create_timer() const {
  if (device_.adapter.timestamp_bits == 0) throw std::runtime_error("this GPU cannot time events");
  const VkQueryPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                      .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                      .queryCount = 1};
  VkQueryPool timer = VK_NULL_HANDLE;
  check(vk_.CreateQueryPool(device_.handle, &info, nullptr, &timer), "create a timer");
  return timer;
}

void Commands::stamp(VkQueryPool timer) {
  vk_.CmdResetQueryPool(recording(), timer, 0, 1);
  vk_.CmdWriteTimestamp(recording(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timer, 0);
}

double Commands::milliseconds_between(VkQueryPool start, VkQueryPool end) const {
  const auto read = [&](VkQueryPool timer) {
    uint64_t ticks = 0;
    check(vk_.GetQueryPoolResults(device_.handle, timer, 0, 1, sizeof ticks, &ticks, sizeof ticks,
                                  VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
          "read a timer");
    return ticks;
  };
  const uint32_t unused = 64 - device_.adapter.timestamp_bits;
  const int64_t ticks = static_cast<int64_t>((read(end) - read(start)) << unused) >> unused;
  return static_cast<double>(ticks) * device_.adapter.nanoseconds_per_tick * 1e-6;
}

void Commands::submit() {
  if (!open_) return;
  memory_barrier(VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
  const Batch& batch = batches_.back();
  open_ = false;
  check_work(vk_.EndCommandBuffer(batch.commands), "finish a command buffer");
  const VkTimelineSemaphoreSubmitInfo signal = {.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                                .signalSemaphoreValueCount = 1,
                                                .pSignalSemaphoreValues = &batch.serial};
  const VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                             .pNext = &signal,
                             .commandBufferCount = 1,
                             .pCommandBuffers = &batch.commands,
                             .signalSemaphoreCount = 1,
                             .pSignalSemaphores = &timeline_};
  check_work(vk_.QueueSubmit(device_.queue, 1, &info, VK_NULL_HANDLE), "submit work");
  submitted_ = batch.serial;
}

bool Commands::is_done(Serial serial) const {
  if (serial <= known_done_ && !is_lost_) return true;
  Serial done = 0;
  check_work(vk_.GetSemaphoreCounterValue(device_.handle, timeline_, &done), "check on the GPU");
  known_done_ = done;
  return serial <= done;
}

void Commands::wait(Serial serial) const {
  // Waking from sleep takes longer than most kernels, so poll first, unless the "GPU" needs this core.
  using Clock = std::chrono::steady_clock;
  const auto give_up = Clock::now() + std::chrono::milliseconds(device_.adapter.is_software() ? 0 : 20);
  while (!is_done(serial)) {
    if (Clock::now() < give_up) continue;
    const VkSemaphoreWaitInfo info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                      .semaphoreCount = 1,
                                      .pSemaphores = &timeline_,
                                      .pValues = &serial};
    check_work(vk_.WaitSemaphores(device_.handle, &info, UINT64_MAX), "wait for the GPU");
  }
}

}  // namespace anygpu::vulkan
