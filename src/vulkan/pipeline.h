#pragma once

#include <condition_variable>
#include <thread>

#include "queue/device.h"
#include "vulkan/disk_cache.h"
#include "vulkan/logical_device.h"

namespace anygpu::vulkan {

class Pipeline final : public queue::Pipeline {
 public:
  Pipeline(const LogicalDevice& device, DiskCache& disk, const lang::Program& program,
           const lang::Target& target);
  Pipeline(const Pipeline&) = delete;
  ~Pipeline() override { device_.vk.DestroyPipeline(device_.handle, handle_, nullptr); }

  VkPipeline handle() const { return handle_; }
  bool was_on_disk() const { return was_on_disk_; }

 private:
  const LogicalDevice& device_;
  VkPipeline handle_ = VK_NULL_HANDLE;
  bool was_on_disk_;
};

// Makes pipelines, several at a time, in the order in which they were asked for. Each has a thread of its
// own, which ends with it, so none is left to trouble a fork or the exit.
class Compiler {
 public:
  explicit Compiler(const LogicalDevice& device) : device_(device), disk_(DiskCache::default_directory()) {}

  queue::FuturePipeline start(lang::Program program, const lang::Target& target, bool caches,
                              queue::Need need);
  int64_t cache_hits() const { return cache_hits_; }

 private:
  struct Lane {
    uint64_t width, started = 0, finished = 0;
  };

  // A driver's compiler can take some hundred megabytes.
  static uint64_t most_at_once() { return std::clamp(std::thread::hardware_concurrency(), 1U, 12U); }

  const LogicalDevice& device_;
  DiskCache disk_, nowhere_{{}};
  std::mutex mutex_;
  std::condition_variable progress_;
  Lane for_now_{most_at_once()};
  Lane for_later_{(most_at_once() + 1) / 2};  // which leaves the program some cores
  std::atomic<int64_t> cache_hits_ = 0;
};

}  // namespace anygpu::vulkan
