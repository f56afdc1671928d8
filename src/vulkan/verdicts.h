#pragma once

#include "queue/tuner.h"
#include "vulkan/adapter.h"
#include "vulkan/disk_cache.h"

namespace anygpu::vulkan {

// They lie among the compiled kernels. Each repeats its key, so that no other GPU's can pass for it.
class DiskVerdicts final : public queue::Verdicts {
 public:
  explicit DiskVerdicts(const Adapter& gpu)
      : of_gpu_(gpu.name + " " + gpu.driver + " " + gpu.target.tuning.family + " " +
                std::string(gpu.cache_id.begin(), gpu.cache_id.end())) {}

  std::string read(const std::string& name) const override {
    const std::string key = key_of(name), text = disk_.read(key);
    return text.starts_with(key) ? text.substr(key.size()) : "";
  }
  void write(const std::string& name, const std::string& verdict) override {
    disk_.write(key_of(name), key_of(name) + verdict);
  }

 private:
  std::string key_of(const std::string& name) const { return "verdict " + of_gpu_ + " " + name + "\n"; }

  std::string of_gpu_;
  DiskCache disk_{DiskCache::default_directory()};
};

}  // namespace anygpu::vulkan
