#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace anygpu::vulkan {

// Compiled kernels, a file each. The cache only saves time, so a file that cannot be read whole is a miss,
// and one that cannot be written is dropped.
class DiskCache {
 public:
  explicit DiskCache(std::filesystem::path directory) : directory_(std::move(directory)) {}

  // ANYGPU_CACHE_DIR, or a folder in the user's cache.
  static std::filesystem::path default_directory();

  // Empty on a miss.
  std::string read(std::string_view key) const;
  void write(std::string_view key, std::string_view data) const;

 private:
  std::filesystem::path directory_;
};

}  // namespace anygpu::vulkan
