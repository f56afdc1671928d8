#pragma once

#include <atomic>
#include <deque>
#include <span>

#include "vulkan/memory.h"

namespace anygpu::vulkan {

// Batches are numbered from 1, in the order in which they run.
using Serial = uint64_t;

struct Location {
  const Memory* memory;
  uint64_t offset;
};

// Records commands into batches, and submits them. Only `is_done` and `wait` are safe to call concurrently.
class Commands {
 public:
  explicit Commands(const Device& device);

  void dispatch(VkPipeline pipeline, std::span<const uint32_t> parameters, uint32_t groups);
  void copy(Location to, Location from, uint64_t bytes);
  // Later commands wait for earlier ones, of earlier batches too.
  void barrier();
  // Timers are reused, never destroyed.
  VkQueryPool create_timer() const;
  void stamp(VkQueryPool timer);
  double milliseconds_between(VkQueryPool start, VkQueryPool end) const;

  // The batch that holds the latest command.
  Serial latest() const { return submitted_ + (open_ ? 1 : 0); }
  Serial submitted() const { return submitted_; }
  void submit();
  bool is_done(Serial serial) const;
  // The batch must have been submitted.
  void wait(Serial serial) const;

 private:
  void check_work(VkResult result, const char* action) const;
  struct Batch {
    VkCommandBuffer commands = VK_NULL_HANDLE;
    Serial serial = 0;
    std::unique_ptr<Memory> parameters;
    VkDescriptorSet parameter_set = VK_NULL_HANDLE;
  };

  VkCommandBuffer recording();
  void bind_long_parameters(std::span<const uint32_t> parameters);
  void memory_barrier(VkPipelineStageFlags later_stages, VkAccessFlags later_access);

  const Device& device_;
  const DeviceApi& vk_;
  VkCommandPool command_pool_ = VK_NULL_HANDLE;
  VkDescriptorPool descriptor_pool_ = VK_NULL_HANDLE;
  VkSemaphore timeline_ = VK_NULL_HANDLE;
  std::deque<Batch> batches_;  // oldest first; the last is the open one, if any is
  bool open_ = false;
  VkPipeline bound_ = VK_NULL_HANDLE;
  uint32_t parameter_bytes_ = 0;
  Serial submitted_ = 0;
  mutable std::atomic<Serial> known_done_ = 0;
  mutable std::atomic<bool> is_lost_ = false;
};

}  // namespace anygpu::vulkan
