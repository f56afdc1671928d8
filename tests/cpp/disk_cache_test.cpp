#include "vulkan/disk_cache.h"

#include <gtest/gtest.h>

#include <fstream>
#include <random>

namespace anygpu::vulkan {
namespace {

namespace fs = std::filesystem;

class Disk : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }

  uint64_t bytes() const {
    uint64_t total = 0;
    for (const auto& file : fs::directory_iterator(folder_)) total += file.file_size();
    return total;
  }

  fs::path folder_ = fs::temp_directory_path() / ("anygpu-" + std::to_string(std::random_device()()));
};

TEST_F(Disk, StaysWithinItsLimitAndKeepsWhatIsInUse) {
  constexpr uint64_t kLimit = 64'000;
  const std::string data(1000, 'x');
  DiskCache cache(folder_, kLimit);
  cache.write("in use", data);
  for (int i = 0; i < 200; ++i) {
    for (const auto& file : fs::directory_iterator(folder_))
      fs::last_write_time(file, file.last_write_time() - std::chrono::seconds(10));
    ASSERT_EQ(cache.read("in use"), data);
    cache.write(std::to_string(i), data);
    ASSERT_LE(bytes(), kLimit);
  }
  EXPECT_EQ(cache.read("0"), "");
  EXPECT_EQ(cache.read("199"), data);
}

TEST_F(Disk, NeverDeletesOtherFiles) {
  fs::create_directories(folder_);
  std::ofstream(folder_ / "12345") << std::string(5000, 'x');
  DiskCache(folder_, 100).write("key", std::string(1000, 'x'));
  EXPECT_EQ(bytes(), 5000);
}

}  // namespace
}  // namespace anygpu::vulkan
