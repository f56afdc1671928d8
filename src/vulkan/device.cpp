#include "vulkan/device.h"

#include <chrono>

namespace anygpu::vulkan {
namespace {

// The host may run this far ahead. Exit and Ctrl-C wait for it all, so a software driver gets less.
constexpr uint32_t kMaxBatches = 64, kMaxSoftwareBatches = 8;
// Metal allows 32 pools of at most this many.
constexpr uint32_t kTimersInPool = 4096;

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

CommandBuffer& Device::recording() {
  if (is_lost_) check(VK_ERROR_DEVICE_LOST, "take work");
  if (encoded_ != nullptr) return *encoded_;
  if (open_) return *batches_.back().commands;
  Batch batch = {.serial = submitted_ + 1};
  if (batches_.size() == (adapter_.is_software() ? kMaxSoftwareBatches : kMaxBatches))
    wait(batches_.front().serial);
  if (!batches_.empty() && is_done(batches_.front().serial)) {
    batch.commands = std::move(batches_.front().commands);
    batches_.pop_front();
  } else {
    batch.commands = std::make_unique<CommandBuffer>(device_, command_pool_, VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                                     kParameterSpace);
  }
  batch.commands->begin();
  open_ = true;
  return *batches_.emplace_back(std::move(batch)).commands;
}

std::unique_ptr<queue::Commands> Device::encode(uint32_t parameter_space, const std::function<void()>& add) {
  auto commands = std::make_unique<CommandBuffer>(device_, command_pool_, VK_COMMAND_BUFFER_LEVEL_SECONDARY,
                                                  parameter_space);
  commands->begin();
  const auto resume = [this](CommandBuffer*) { encoded_ = nullptr; };
  const std::unique_ptr<CommandBuffer, decltype(resume)> detour(encoded_ = commands.get(), resume);
  add();
  check(vk_.EndCommandBuffer(commands->handle()), "finish a command buffer");
  return commands;
}

void Device::dispatch(const queue::Pipeline& pipeline, std::span<const uint32_t> parameters,
                      std::span<const kernels::BoundStorage>, uint32_t groups) {
  recording().dispatch(static_cast<const Pipeline&>(pipeline), parameters, groups);
}

void Device::run(const queue::Commands& commands) {
  recording().run(static_cast<const CommandBuffer&>(commands));
}

void Device::copy(queue::Location to, queue::Location from, uint64_t bytes) {
  const VkBufferCopy region = {from.offset, to.offset, bytes};
  vk_.CmdCopyBuffer(recording().handle(), buffer_at(from), buffer_at(to), 1, &region);
}

void Device::barrier() { recording().barrier(); }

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
  vk_.CmdPipelineBarrier(recording().handle(), kStages, kStages, 0, 0, nullptr, 1, &barrier, 0, nullptr);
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
  vk_.CmdResetQueryPool(recording().handle(), pool, query, 1);
  vk_.CmdWriteTimestamp(recording().handle(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, query);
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
  vk_.CmdFillBuffer(recording().handle(), receipts_.buffer(), serial % kMaxBatches * sizeof(uint32_t),
                    sizeof(uint32_t), static_cast<uint32_t>(serial));
  recording().barrier(VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
  const Batch& batch = batches_.back();
  VkCommandBuffer commands = batch.commands->handle();
  open_ = false;
  check_work(vk_.EndCommandBuffer(commands), "finish a command buffer");
  const VkTimelineSemaphoreSubmitInfo signal = {.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                                .signalSemaphoreValueCount = 1,
                                                .pSignalSemaphoreValues = &batch.serial};
  const VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                             .pNext = &signal,
                             .commandBufferCount = 1,
                             .pCommandBuffers = &commands,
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
