#pragma once

#include <unordered_map>

#include "kernels/launch.h"
#include "vulkan/pipeline.h"

namespace anygpu::queue {

// The kernels built so far, by key. With ANYGPU_CHECK_KEYS=1 every launch is traced again and compared with
// the kernel that its key found, which exposes a choice that a skeleton forgot to specialise on.
class KernelCache {
 public:
  explicit KernelCache(const vulkan::Device& device);

  VkPipeline find(const kernels::Launch& launch);
  int64_t compiles() const { return compiles_; }
  int64_t disk_hits() const { return disk_hits_; }

 private:
  struct Kernel {
    VkPipeline pipeline;
    lang::Program program;  // only when keys are checked
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  const vulkan::Device& device_;
  vulkan::DiskCache disk_;
  bool checks_keys_;
  std::unordered_map<std::string, Kernel, Hash, std::equal_to<>> kernels_;
  int64_t compiles_ = 0, disk_hits_ = 0;
};

}  // namespace anygpu::queue
