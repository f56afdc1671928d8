#include <gtest/gtest.h>

#include <thread>

#include "kernels/map.h"
#include "kernels/reduce.h"
#include "queue/devices.h"

// These run on the first GPU, so that the sanitizers see the allocator, fusion and recording at work.
namespace anygpu::queue {
namespace {

using kernels::Operand;
using lang::DType;
using lang::Value;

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
  open(0).empty_cache();
  open(0).with_figures([](const MemoryFigures& figures) { EXPECT_EQ(figures.reserved_bytes.current, 0); });
}

TEST(Queue, ARecordingSharesBindingsAndUndoesItsWrites) {
  const Array x(std::vector{1, 2, 3});
  open(0).start_recording(true);
  open(0).begin_recorded_call(false);
  add_into(x, x, x);
  EXPECT_THROW(x.read(), std::runtime_error);
  const Recording recording = open(0).stop_recording();
  ASSERT_EQ(recording.calls.at(0).size(), 1);
  EXPECT_EQ(recording.calls[0][0].bound.size(), 1);
  EXPECT_EQ(x.read(), (std::vector{1, 2, 3}));
}

}  // namespace
}  // namespace anygpu::queue
