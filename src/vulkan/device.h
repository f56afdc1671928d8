#pragma once

#include "vulkan/command_buffer.h"

namespace anygpu::vulkan {

using queue::Serial;

// What a queue needs, on Vulkan: a command buffer for each batch, and a timeline semaphore that counts them.
class Device final : public queue::Device {
 public:
  explicit Device(const Adapter& adapter);

  Properties properties() const override {
    return {adapter_.name, adapter_.target, adapter_.max_allocation, adapter_.timestamp_bits > 0};
  }
  uint64_t total_memory() const override { return adapter_.memory_for_tensors().second; }
  bool is_over_budget() const override;
  std::unique_ptr<queue::Memory> allocate(uint64_t bytes, Placement placement) override {
    return std::make_unique<Memory>(device_, bytes, placement);
  }
  std::unique_ptr<queue::Memory> open(const queue::MemoryHandle& handle) override {
    return std::make_unique<Memory>(device_, handle.bytes, Placement::Shared, &handle);
  }
  queue::FuturePipeline compile(lang::Program program, const lang::Target& target, bool caches,
                                queue::Need need) override {
    return compiler_.start(std::move(program), target, caches, need);
  }
  int64_t cache_hits() const override { return compiler_.cache_hits(); }
  queue::Timer create_timer() override;
  std::unique_ptr<queue::Commands> encode(uint32_t parameter_space,
                                          const std::function<void()>& add) override;

  void dispatch(const queue::Pipeline& pipeline, std::span<const uint32_t> parameters,
                std::span<const kernels::BoundStorage>, uint32_t groups) override;
  void run(const queue::Commands& commands) override;
  void copy(queue::Location to, queue::Location from, uint64_t bytes) override;
  void barrier() override;
  void stamp(queue::Timer timer) override;
  void hand_over(queue::Location first, uint64_t bytes, bool to_others) override;

  void submit() override;
  Serial submitted() const override { return submitted_; }
  bool is_done(Serial serial) const override;
  void wait(Serial serial) const override;
  double milliseconds_between(queue::Timer start, queue::Timer end) const override;

 private:
  struct Batch {
    std::unique_ptr<CommandBuffer> commands;
    Serial serial = 0;
  };

  void check_work(VkResult result, const char* action) const;
  std::pair<VkQueryPool, uint32_t> query_of(queue::Timer timer) const;
  bool has_receipt(Serial serial) const;
  CommandBuffer& recording();

  const Adapter& adapter_;
  LogicalDevice device_;
  const DeviceApi& vk_;
  Compiler compiler_;
  // Each batch ends by writing its number here. A driver that has lost the device may say that all is done.
  Memory receipts_;
  VkCommandPool command_pool_ = VK_NULL_HANDLE;
  VkSemaphore timeline_ = VK_NULL_HANDLE;
  std::vector<VkQueryPool> timer_pools_;
  queue::Timer timers_ = 0;
  std::deque<Batch> batches_;  // oldest first; the last is the open one, if any is
  bool open_ = false;
  CommandBuffer* encoded_ = nullptr;  // takes the open batch's place during `encode`
  Serial submitted_ = 0;
  mutable std::atomic<Serial> known_done_ = 0;
  mutable std::atomic<bool> is_lost_ = false;
};

}  // namespace anygpu::vulkan
