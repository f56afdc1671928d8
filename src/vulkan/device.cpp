#include "vulkan/device.h"

#include <chrono>

namespace anygpu::vulkan {
namespace {

// The host may run this far ahead. Exit and Ctrl-C wait for it all, so a software driver gets less.
constexpr uint32_t kMaxBatches = 64, kMaxSoftwareBatches = 8;
// Metal allows 32 pools of at most this many.
constexpr uint32_t kTimersInPool = 4096;
constexpr VkPipelineStageFlags kStages =
    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
constexpr VkAccessFlags kReads = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;

VkBuffer buffer_at(queue::Location at) { return static_cast<const Memory*>(at.memory)->buffer(); }

}  // namespace

Device::Device(const Adapter& adapter)
    : adapter_(adapter),
      device_(adapter),
      vk_(device_.vk),
      compiler_(device_),
      receipts_(device_, kMaxBatches * sizeof(uint32_t), Placement::Host) {
  std::memset(receipts_.mapped, 0, kMaxBatches * sizeof(uint32_t));
  const VkCommandPoolCreateInfo commands = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                            .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                            .queueFamilyIndex = adapter.queue_family};
  check(vk_.CreateCommandPool(device_.handle, &commands, nullptr, &command_pool_), "create a command pool");
  const VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, kMaxBatches};
  const VkDescriptorPoolCreateInfo descriptors = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                                  .maxSets = kMaxBatches,
                                                  .poolSizeCount = 1,
                                                  .pPoolSizes = &size};
  check(vk_.CreateDescriptorPool(device_.handle, &descriptors, nullptr, &descriptor_pool_),
        "create a descriptor pool");
  const VkSemaphoreTypeCreateInfo type = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo semaphore = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
  check(vk_.CreateSemaphore(device_.handle, &semaphore, nullptr, &timeline_), "create a semaphore");
}

bool Device::is_over_budget() const {
  return std::ranges::any_of(adapter_.budgets(), [](const Budget& heap) { return heap.used > heap.granted; });
}

// Once work has been lost, no later result can be trusted.
void Device::check_work(VkResult result, const char* action) const {
  if (result < VK_SUCCESS) is_lost_ = true;
  check(is_lost_ ? VK_ERROR_DEVICE_LOST : result, action);
}

// A later batch may have taken its place since, and the numbers wrap around.
bool Device::has_receipt(Serial serial) const {
  const uint32_t receipt = reinterpret_cast<const volatile uint32_t*>(receipts_.mapped)[serial % kMaxBatches];
  return static_cast<int32_t>(receipt - static_cast<uint32_t>(serial)) >= 0;
}

VkCommandBuffer Device::recording() {
  if (is_lost_) check(VK_ERROR_DEVICE_LOST, "take work");
  if (open_) return batches_.back().commands;
  Batch batch;
  if (batches_.size() == (adapter_.is_software() ? kMaxSoftwareBatches : kMaxBatches))
    wait(batches_.front().serial);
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

void Device::bind_long_parameters(std::span<const uint32_t> parameters) {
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
    const VkDescriptorBufferInfo buffer = {batch.parameters->buffer(), 0, kMostParameterBytes};
    const VkWriteDescriptorSet write = {.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                        .dstSet = batch.parameter_set,
                                        .descriptorCount = 1,
                                        .descriptorType = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
                                        .pBufferInfo = &buffer};
    vk_.UpdateDescriptorSets(device_.handle, 1, &write, 0, nullptr);
  }
  std::memcpy(batch.parameters->mapped + parameter_bytes_, parameters.data(), parameters.size_bytes());
  vk_.CmdBindDescriptorSets(batch.commands, VK_PIPELINE_BIND_POINT_COMPUTE, device_.layout, 0, 1,
                            &batch.parameter_set, 1, &parameter_bytes_);
  parameter_bytes_ += kernels::ceil_div(parameters.size_bytes(), kParameterAlignment) * kParameterAlignment;
}

void Device::dispatch(const queue::Pipeline& pipeline, std::span<const uint32_t> parameters,
                      std::span<const kernels::BoundStorage>, uint32_t groups) {
  if (parameters.size() > adapter_.target.inline_parameters) {
    bind_long_parameters(parameters);
  } else {
    vk_.CmdPushConstants(recording(), device_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, parameters.size_bytes(),
                         parameters.data());
  }
  VkPipeline handle = static_cast<const Pipeline&>(pipeline).handle();
  if (handle != bound_) vk_.CmdBindPipeline(recording(), VK_PIPELINE_BIND_POINT_COMPUTE, bound_ = handle);
  vk_.CmdDispatch(recording(), groups, 1, 1);
}

void Device::copy(queue::Location to, queue::Location from, uint64_t bytes) {
  const VkBufferCopy region = {from.offset, to.offset, bytes};
  vk_.CmdCopyBuffer(recording(), buffer_at(from), buffer_at(to), 1, &region);
}

void Device::memory_barrier(VkPipelineStageFlags later_stages, VkAccessFlags later_access) {
  const VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, kWrites, later_access};
  vk_.CmdPipelineBarrier(recording(), kStages, later_stages, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void Device::barrier() { memory_barrier(kStages, kReads | kWrites); }

void Device::hand_over(queue::Location first, uint64_t bytes, bool to_others) {
  const uint32_t ours = adapter_.queue_family, theirs = VK_QUEUE_FAMILY_EXTERNAL;
  const VkBufferMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER,
                                         .srcAccessMask = to_others ? kWrites : 0,
                                         .dstAccessMask = to_others ? 0 : kReads | kWrites,
                                         .srcQueueFamilyIndex = to_others ? ours : theirs,
                                         .dstQueueFamilyIndex = to_others ? theirs : ours,
                                         .buffer = buffer_at(first),
                                         .offset = first.offset,
                                         .size = bytes};
  vk_.CmdPipelineBarrier(recording(), kStages, kStages, 0, 0, nullptr, 1, &barrier, 0, nullptr);
}

queue::Timer Device::create_timer() {
  if (adapter_.timestamp_bits == 0) throw std::runtime_error("this GPU cannot time events");
  if (timers_ % kTimersInPool == 0) {
    const VkQueryPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                        .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                        .queryCount = kTimersInPool};
    VkQueryPool pool = VK_NULL_HANDLE;
    check(vk_.CreateQueryPool(device_.handle, &info, nullptr, &pool), "create a timer");
    timer_pools_.push_back(pool);
  }
  return ++timers_;
}

std::pair<VkQueryPool, uint32_t> Device::query_of(queue::Timer timer) const {
  return {timer_pools_[(timer - 1) / kTimersInPool], (timer - 1) % kTimersInPool};
}

void Device::stamp(queue::Timer timer) {
  const auto [pool, query] = query_of(timer);
  vk_.CmdResetQueryPool(recording(), pool, query, 1);
  vk_.CmdWriteTimestamp(recording(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, query);
}

double Device::milliseconds_between(queue::Timer start, queue::Timer end) const {
  const auto read = [&](queue::Timer timer) {
    const auto [pool, query] = query_of(timer);
    uint64_t ticks = 0;
    check_work(vk_.GetQueryPoolResults(device_.handle, pool, query, 1, sizeof ticks, &ticks, sizeof ticks,
                                       VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
               "read a timer");
    return ticks;
  };
  const uint32_t unused = 64 - adapter_.timestamp_bits;
  const int64_t ticks = static_cast<int64_t>((read(end) - read(start)) << unused) >> unused;
  return static_cast<double>(ticks) * adapter_.nanoseconds_per_tick * 1e-6;
}

void Device::submit() {
  const Serial serial = submitted_ + 1;
  vk_.CmdFillBuffer(recording(), receipts_.buffer(), serial % kMaxBatches * sizeof(uint32_t),
                    sizeof(uint32_t), static_cast<uint32_t>(serial));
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

bool Device::is_done(Serial serial) const {
  const Serial known = known_done_;
  if (serial <= known && !is_lost_) return true;
  Serial done = 0;
  check_work(vk_.GetSemaphoreCounterValue(device_.handle, timeline_, &done), "check on the GPU");
  for (Serial next = known + 1; next <= done; ++next) {
    if (!has_receipt(next)) check_work(VK_ERROR_DEVICE_LOST, "finish its work");
  }
  known_done_ = done;
  return serial <= done;
}

void Device::wait(Serial serial) const {
  // Waking from sleep takes longer than most kernels, so poll first, unless the "GPU" needs this core.
  using Clock = std::chrono::steady_clock;
  const auto give_up = Clock::now() + std::chrono::milliseconds(adapter_.is_software() ? 0 : 20);
  while (!is_done(serial)) {
    if (Clock::now() < give_up) continue;
    const VkSemaphoreWaitInfo info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                      .semaphoreCount = 1,
                                      .pSemaphores = &timeline_,
                                      .pValues = &serial};
    const VkResult result = vk_.WaitSemaphores(device_.handle, &info, UINT64_MAX);
    check_work(result, "wait for the GPU");
    if (result == VK_SUCCESS && !is_done(serial)) check_work(VK_ERROR_DEVICE_LOST, "wait for the GPU");
  }
}

}  // namespace anygpu::vulkan
