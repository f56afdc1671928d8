#include "queue/pool.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace anygpu::queue {
namespace {

struct ImaginaryMemory final : Memory {
  void refresh(uint64_t, uint64_t) const override {}
};

Pool imaginary_pool() {
  return Pool([next = uint64_t{0}](uint64_t bytes) mutable {
    auto memory = std::make_unique<ImaginaryMemory>();
    memory->address = std::exchange(next, next + bytes);
    return memory;
  });
}

void free(Pool& pool, Extent* extent) {
  pool.write_off(*extent);
  pool.recycle(extent);
}

TEST(Pool, ReusesAFreedBlock) {
  Pool pool = imaginary_pool();
  Extent* first = pool.allocate(20 << 20);
  const uint64_t address = first->address;
  free(pool, first);
  Extent* second = pool.allocate(20 << 20);
  EXPECT_EQ(second->address, address);
  EXPECT_EQ(pool.figures().segments.added, 1);
  free(pool, second);
  pool.trim();
}

TEST(Pool, LiveExtentsNeverOverlapAndAllMemoryComesBack) {
  std::mt19937 random(2);
  Pool pool = imaginary_pool();
  std::map<uint64_t, Extent*> live;
  for (int step = 0; step < 20000; ++step) {
    if (step % 1000 == 0) pool.trim();
    if (live.size() > random() % 200) {
      free(pool, live.extract(std::next(live.begin(), static_cast<int>(random() % live.size()))).mapped());
      continue;
    }
    const uint64_t bytes = 1 + random() % (uint64_t{1} << random() % 26);
    Extent* extent = pool.allocate(bytes);
    ASSERT_GE(extent->size, bytes);
    ASSERT_EQ(extent->address % 512, 0);
    const auto [place, is_new] = live.emplace(extent->address, extent);
    ASSERT_TRUE(is_new);
    const auto apart = [](const Extent* a, const Extent* b) { return a->address + a->size <= b->address; };
    ASSERT_TRUE(place == live.begin() || apart(std::prev(place)->second, extent));
    ASSERT_TRUE(std::next(place) == live.end() || apart(extent, std::next(place)->second));
  }
  for (const auto& entry : live) free(pool, entry.second);
  pool.trim();
  EXPECT_EQ(pool.figures().allocated_bytes.current, 0);
  EXPECT_EQ(pool.figures().reserved_bytes.current, 0);
}

}  // namespace
}  // namespace anygpu::queue
