#include "vulkan/disk_cache.h"

#include <fstream>
#include <random>
#include <sstream>

namespace anygpu::vulkan {
namespace {

std::string digest(std::string_view bytes) { return std::to_string(std::hash<std::string_view>()(bytes)); }

}  // namespace

std::filesystem::path DiskCache::default_directory() {
  for (const auto& [variable, folder] :
       {std::pair{"ANYGPU_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "anygpu"}, {"HOME", ".cache/anygpu"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') return std::filesystem::path(root) / folder;
  }
  return {};
}

// Drivers trust what they are given, so a file starts with a line that holds the digest of the rest.
std::string DiskCache::read(std::string_view key) const {
  if (directory_.empty()) return {};
  std::ifstream file(directory_ / digest(key), std::ios::binary);
  std::string expected;
  std::ostringstream data;
  std::getline(file, expected);
  data << file.rdbuf();
  return digest(data.view()) == expected ? data.str() : "";
}

void DiskCache::write(std::string_view key, std::string_view data) const {
  if (directory_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(directory_, ignored);
  // Renaming is atomic, so other processes never see half a file.
  const std::filesystem::path draft = directory_ / ("draft-" + std::to_string(std::random_device()()));
  std::ofstream(draft, std::ios::binary) << digest(data) << '\n' << data;
  std::filesystem::rename(draft, directory_ / digest(key), ignored);
}

}  // namespace anygpu::vulkan
