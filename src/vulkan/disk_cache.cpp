#include "vulkan/disk_cache.h"

#include <fstream>
#include <random>

#include "queue/settings.h"

namespace anygpu::vulkan {
namespace {

namespace fs = std::filesystem;

// The folder may be one that the user keeps other files in.
constexpr const char* kExtension = ".anygpu-kernel";
// The folder is measured whenever a process has written this share of the limit.
constexpr uint64_t kShares = 16;

std::string digest(std::string_view bytes) { return std::to_string(std::hash<std::string_view>()(bytes)); }

}  // namespace

fs::path DiskCache::default_directory() {
  for (const auto& [variable, folder] : {std::pair{"ANYGPU_CACHE_DIR", ""},
                                         {"XDG_CACHE_HOME", "anygpu"},
                                         {"LOCALAPPDATA", "anygpu"},
                                         {"HOME", ".cache/anygpu"}}) {
    const std::string_view root = queue::setting(variable);
    if (!root.empty()) return fs::path(root) / folder;
  }
  return {};
}

fs::path DiskCache::file_of(std::string_view key) const { return directory_ / (digest(key) + kExtension); }

// Drivers trust what they are given, so a file starts with a line that holds the digest of the rest.
std::string DiskCache::read(std::string_view key) const {
  if (directory_.empty()) return {};
  const fs::path path = file_of(key);
  std::ifstream file(path, std::ios::binary);
  std::string expected;
  std::ostringstream data;
  std::getline(file, expected);
  data << file.rdbuf();
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return digest(data.view()) == expected ? data.str() : "";
}

void DiskCache::write(std::string_view key, std::string_view data) {
  if (directory_.empty()) return;
  std::error_code error;
  fs::create_directories(directory_, error);
  // Renaming is atomic, so other processes never see half a file.
  const fs::path draft = directory_ / ("draft-" + std::to_string(std::random_device()()) + kExtension);
  const std::string header = digest(data) + '\n';
  std::ofstream(draft, std::ios::binary) << header << data;
  fs::rename(draft, file_of(key), error);
  if (error) fs::remove(draft, error);
  room_ -= std::ssize(header) + std::ssize(data);
  if (room_ >= 0) return;
  room_ = static_cast<int64_t>(limit_ / kShares);
  prune();
}

void DiskCache::prune() const {
  std::error_code ignored;  // other processes delete files too
  std::vector<std::tuple<fs::file_time_type, uint64_t, fs::path>> files;
  for (fs::directory_iterator file(directory_, ignored), end; file != end; file.increment(ignored)) {
    const uint64_t size = file->file_size(ignored);
    if (!ignored && file->path().extension() == kExtension)
      files.emplace_back(file->last_write_time(ignored), size, file->path());
  }
  std::ranges::sort(files, std::greater());
  uint64_t total = limit_ / kShares;
  for (const auto& [time, size, path] : files) {
    total += size;
    if (total > limit_) fs::remove(path, ignored);
  }
}

}  // namespace anygpu::vulkan
