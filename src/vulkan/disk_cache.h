#pragma once

#include <filesystem>

#include "standard.h"

namespace anygpu::vulkan {

// Compiled kernels, a file each. The cache only saves time, so a file that cannot be read whole is a miss,
// and one that cannot be written is dropped.
class DiskCache {
 public:
  // Beyond `limit` bytes, the files that have gone unused the longest are deleted.
  explicit DiskCache(std::filesystem::path directory, uint64_t limit = uint64_t{512} << 20)
      : directory_(std::move(directory)), limit_(limit) {}

  // ANYGPU_CACHE_DIR, or a folder in the user's cache.
  static std::filesystem::path default_directory();

  // Empty on a miss.
  std::string read(std::string_view key) const;
  void write(std::string_view key, std::string_view data);

 private:
  std::filesystem::path file_of(std::string_view key) const;
  void prune() const;

  std::filesystem::path directory_;
  uint64_t limit_;
  std::atomic<int64_t> room_ = 0;  // what may be written before the folder is measured again
};

}  // namespace anygpu::vulkan
