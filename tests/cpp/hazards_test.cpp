#include "queue/hazards.h"

#include <gtest/gtest.h>

#include <bitset>
#include <random>

namespace anygpu::queue {
namespace {

bool barrier_between(Access first, Access second) {
  Hazards hazards;
  hazards.needs_barrier({&first, 1});
  return hazards.needs_barrier({&second, 1});
}

TEST(Hazards, OnlyOverlapWithAWriteConflicts) {
  EXPECT_TRUE(barrier_between({0, 8, true}, {7, 9, false}));
  EXPECT_TRUE(barrier_between({0, 8, false}, {7, 9, true}));
  EXPECT_TRUE(barrier_between({0, 8, true}, {2, 3, true}));
  EXPECT_FALSE(barrier_between({0, 8, false}, {0, 8, false}));
  EXPECT_FALSE(barrier_between({0, 8, true}, {8, 16, true}));
}

TEST(Hazards, AgreesWithTrackingEveryByte) {
  std::mt19937 random(1);
  Hazards hazards;
  std::bitset<512> read, written;
  for (int command = 0; command < 20000; ++command) {
    std::vector<Access> accesses;
    std::bitset<512> reads, writes;
    for (size_t count = 1 + random() % 3; count > 0; --count) {
      const uint64_t begin = random() % 490;
      const Access& access =
          accesses.emplace_back(Access{begin, begin + 1 + random() % 20, random() % 6 == 0});
      for (uint64_t byte = access.begin; byte < access.end; ++byte)
        (access.writes ? writes : reads).set(byte);
    }
    const bool conflicts = ((reads | writes) & written).any() || (writes & read).any();
    ASSERT_EQ(hazards.needs_barrier(accesses), conflicts) << "at command " << command;
    read = conflicts ? reads : read | reads;
    written = conflicts ? writes : written | writes;
  }
}

}  // namespace
}  // namespace anygpu::queue
