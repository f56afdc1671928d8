#include <gtest/gtest.h>

#include <thread>

#include "kernels/skeletons.h"
#include "vulkan/device.h"
#include "vulkan/gpus.h"

// These run on the first GPU, so that the sanitizers see the allocator, fusion and recording at work.
namespace anygpu::queue {
namespace {

using kernels::Operand;
using lang::DType;
using lang::Value;
using vulkan::open;

struct Array {
  explicit Array(int64_t count) : count(count), scratch(open(0), DType::I32, count, {1}) {}
  explicit Array(const std::vector<int32_t>& values) : Array(std::ssize(values)) {
    open(0).upload(block(), 0, values.data(), 4 * count, true);
  }

  const Block& block() const { return static_cast<const Block&>(*scratch.storage); }
  std::vector<int32_t> read() const {
    std::vector<int32_t> values(count);
    open(0).download(values.data(), block(), 0, 4 * count, true);
    return values;
  }

  int64_t count;
  kernels::Scratch scratch;
};

void add_into(const Array& out, const Array& a, const Array& b) {
  map(open(0), {out.count}, {out.scratch.view},
      {[](Value x, Value y) { return x + y; },
       {Operand::element(a.scratch.view), Operand::element(b.scratch.view)}});
}

// The sum of `times` times 1, 2 ... count, through freed temporaries.
int32_t sum_of_multiples(int32_t count, int times) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 1);
  const Array step(values), total(1);
  Array sum = step;
  for (int i = 1; i < times; ++i) {
    const Array next(count);
    add_into(next, sum, step);
    sum = next;
  }
  View output = total.scratch.view;
  output.strides = {0};
  reduce(open(0), {{count},
                   kernels::kAllAxes,
                   {{}, {Operand::element(sum.scratch.view)}},
                   {.type = lang::Type::I32},
                   {},
                   {output}});
  sum = step;
  return total.read()[0];
}

TEST(Queue, ThreadsGetTheirOwnSumsAndLeaveNoMemory) {
  std::vector<std::thread> threads;
  for (int times = 1; times <= 4; ++times) {
    threads.emplace_back([times] {
      for (const int32_t count : {1, 37, 5000})
        EXPECT_EQ(sum_of_multiples(count, times * 9), times * 9 * (count * (count + 1) / 2));
    });
  }
  for (std::thread& thread : threads) thread.join();
  open(0).allocator()->empty_cache();
  EXPECT_EQ(open(0).allocator()->figures().reserved_bytes.current, 0);
}

TEST(Queue, AFunctionThatCannotBeTracedFailsInItsOwnCall) {
  const Array x(std::vector{1, 2, 3});
  add_into(x, x, x);
  const auto mixed = [](Value number) { return number + lang::constant(lang::Type::F32, 1); };
  EXPECT_THROW(map(open(0), {3}, {x.scratch.view}, {mixed, {Operand::element(x.scratch.view)}}),
               std::logic_error);
  EXPECT_EQ(x.read(), (std::vector{2, 4, 6}));
}

TEST(Queue, LongLoopsAreCutIntoBatches) {
  const Array x(int64_t{open(0).target().cores} * 256 * 8);
  const auto batches = [&](kernels::Function function) {
    open(0).synchronize();
    const int64_t before = open(0).counts().batches;
    map(open(0), {x.count}, {x.scratch.view}, {function, {Operand::position({1})}});
    EXPECT_EQ(x.read().back(), x.count - 1);
    return open(0).counts().batches - before;
  };
  const kernels::Function same = [](Value place) { return place; };
  EXPECT_EQ(batches(kernels::Function::lengthy(same)), 1);
  EXPECT_GE(batches(kernels::Function::looping(same, kernels::kMostTrips)), 4);
}

// Copies through scratch memory, and counts how often it had to say so.
struct CopyTwice {
  void operator()(const Array& to, const Array& from) {
    const kernels::Signature signature(name, to.scratch.view, from.scratch.view);
    open(0).plan(signature, [&](kernels::Launcher& launcher) {
      const kernels::Scratch between(launcher, DType::I32, to.count, {1});
      map(launcher, {to.count}, {between.view}, {{}, {Operand::element(from.scratch.view)}});
      map(launcher, {to.count}, {to.scratch.view}, {copy, {Operand::element(between.view)}});
      return ++plannings, is_settled;
    });
  }

  const char* name;
  bool is_settled;
  int plannings = 0;
  kernels::Function copy = kernels::Function::lengthy({});
};

TEST(Plans, WhatRecursIsPlannedTwiceUnlessItMayChange) {
  for (CopyTwice copy : {CopyTwice{"settled", true}, CopyTwice{"unsettled", false}}) {
    std::vector<Array> results;
    for (int32_t i = 0; i < 5; ++i) copy(results.emplace_back(2), Array(std::vector{i, -i}));
    for (int32_t i = 0; i < 5; ++i) EXPECT_EQ(results[i].read(), (std::vector{i, -i}));
    EXPECT_EQ(copy.plannings, copy.is_settled ? 2 : 5);
  }
}

// Finds each launch's kernel, and runs nothing.
struct SmallCache final : kernels::Launcher {
  const lang::Target& target() const override { return plain; }
  std::shared_ptr<kernels::Storage> scratch(uint64_t) override { return {}; }
  void launch(const kernels::Launch& launch) override { latest = cache.record_of(launch, Need::Now); }

  int64_t compiles_for(uint8_t choice) {
    const int64_t before = cache.compiles();
    map(*this, {}, {}, {[choice] { lang::u32(choice); }, {}});
    return cache.compiles() - before;
  }

  lang::Target plain;
  int waits = 0;
  std::optional<LaunchRecord> latest;
  KernelCache cache = {*new vulkan::Device(vulkan::adapter(0)), false, [this] { ++waits; }, 4};
};

TEST(KernelCache, EvictsWhatWasUsedLongestAgo) {
  static SmallCache& small = *new SmallCache;  // a device lives as long as the process
  for (int choice = 1; choice <= 12; ++choice) {
    EXPECT_EQ(small.compiles_for(choice), 1);
    EXPECT_EQ(small.compiles_for(1), 0);
  }
  EXPECT_GT(small.waits, 0);
  EXPECT_EQ(small.compiles_for(2), 1);
}

TEST(KernelCache, KeepsWhatARecordHolds) {
  static SmallCache& small = *new SmallCache;
  small.compiles_for(1);
  const std::optional<LaunchRecord> held = small.latest;
  for (int choice = 2; choice <= 12; ++choice) small.compiles_for(choice);
  EXPECT_EQ(small.compiles_for(1), 0);
  EXPECT_EQ(small.compiles_for(2), 1);
}

TEST(Queue, AGraphRunsAsOftenAsItIsAsked) {
  const Array x(std::vector{1, 2, 3});
  open(0).begin_capture(1, [] { return true; });
  map(open(0), {3}, {x.scratch.view},
      {[](Value number) { return number * 3; }, {Operand::element(x.scratch.view)}});
  const std::shared_ptr<Graph> graph = open(0).end_capture();
  EXPECT_EQ(x.read(), (std::vector{1, 2, 3}));
  for (int i = 0; i < 2; ++i) open(0).replay(*graph);
  EXPECT_EQ(x.read(), (std::vector{9, 18, 27}));
}

TEST(Queue, AnEventEndsBeforeALaterGraph) {
  const Array x(std::vector{1, 2, 3});
  open(0).begin_capture(1, [] { return true; });
  add_into(x, x, x);
  const std::shared_ptr<Graph> graph = open(0).end_capture();
  Event before, after;
  add_into(x, x, x);
  open(0).record(before, false);
  open(0).replay(*graph);
  open(0).record(after, false);
  EXPECT_LT(before.serial, after.serial);
  EXPECT_EQ(x.read(), (std::vector{4, 8, 12}));
}

TEST(Queue, ARecordingSharesBindingsAndUndoesItsWrites) {
  const Array x(std::vector{1, 2, 3});
  open(0).start_recording(true);
  open(0).recorder()->begin_call(false);
  add_into(x, x, x);
  EXPECT_THROW(x.read(), std::runtime_error);
  const Recording recording = open(0).stop_recording();
  ASSERT_EQ(recording.calls.at(0).size(), 1);
  EXPECT_EQ(recording.calls[0][0].bound.size(), 1);
  EXPECT_EQ(x.read(), (std::vector{1, 2, 3}));
}

}  // namespace
}  // namespace anygpu::queue
