#include "queue/pool.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace anygpu::queue {
namespace {

Pool imaginary_pool() {
  return {nullptr, [next = uint64_t{0}](uint64_t bytes) mutable {
            return std::pair(std::shared_ptr<vulkan::Memory>(), std::exchange(next, next + bytes));
          }};
}

TEST(Pool, ReusesAFreedBlock) {
  Pool pool = imaginary_pool();
  Block* first = pool.allocate(20 << 20);
  const uint64_t address = first->address;
  pool.free(first);
  Block* second = pool.allocate(20 << 20);
  EXPECT_EQ(second->address, address);
  EXPECT_EQ(pool.figures().segments.added, 1);
  pool.free(second);
  pool.trim();
}

TEST(Pool, LiveBlocksNeverOverlapAndAllMemoryComesBack) {
  std::mt19937 random(2);
  Pool pool = imaginary_pool();
  std::map<uint64_t, Block*> live;
  for (int step = 0; step < 20000; ++step) {
    if (step % 1000 == 0) pool.trim();
    if (live.size() > random() % 200) {
      pool.free(live.extract(std::next(live.begin(), static_cast<int>(random() % live.size()))).mapped());
      continue;
    }
    const uint64_t bytes = 1 + random() % (uint64_t{1} << random() % 26);
    Block* block = pool.allocate(bytes);
    ASSERT_GE(block->size, bytes);
    ASSERT_EQ(block->address % 512, 0);
    const auto [place, is_new] = live.emplace(block->address, block);
    ASSERT_TRUE(is_new);
    const auto apart = [](const Block* a, const Block* b) { return a->address + a->size <= b->address; };
    ASSERT_TRUE(place == live.begin() || apart(std::prev(place)->second, block));
    ASSERT_TRUE(std::next(place) == live.end() || apart(block, std::next(place)->second));
  }
  for (const auto& entry : live) pool.free(entry.second);
  pool.trim();
  EXPECT_EQ(pool.figures().allocated_bytes.current, 0);
  EXPECT_EQ(pool.figures().reserved_bytes.current, 0);
}

}  // namespace
}  // namespace anygpu::queue
