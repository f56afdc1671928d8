#include "queue/stream.h"

#include <gtest/gtest.h>

namespace anygpu::queue {
namespace {

// Writes down its commands. A dispatch is the number of its groups.
struct Notebook final : Device {
  Properties properties() const override { return {"notebook", {.inline_parameters = 32}, 0}; }
  uint64_t total_memory() const override { return 0; }
  bool is_over_budget() const override { return false; }
  std::unique_ptr<Memory> allocate(uint64_t, Placement) override { return {}; }
  std::unique_ptr<Memory> open(const MemoryHandle&) override { return {}; }
  FuturePipeline compile(lang::Program, const lang::Target&, bool, Need) override { return {}; }
  int64_t cache_hits() const override { return 0; }
  Timer create_timer() override { return 1; }
  void dispatch(const Pipeline&, std::span<const uint32_t>, std::span<const kernels::BoundStorage>,
                uint32_t groups) override {
    notes += std::to_string(groups);
  }
  std::unique_ptr<Commands> encode(uint32_t, const std::function<void()>& add) override {
    notes += '(', add(), notes += ')';
    return std::make_unique<Commands>();
  }
  void run(const Commands&) override { notes += 'R'; }
  void copy(Location, Location, uint64_t) override {}
  void barrier() override { notes += '|'; }
  void stamp(Timer) override {}
  void hand_over(Location, uint64_t, bool) override {}
  void submit() override { notes += '.'; }
  Serial submitted() const override { return std::ranges::count(notes, '.'); }
  bool is_done(Serial serial) const override { return serial <= submitted(); }
  void wait(Serial) const override {}
  double milliseconds_between(Timer, Timer) const override { return 0; }

  std::string notes;
};

class Backlog : public testing::Test {
 protected:
  void launch(int number, const Block& from, const Block& to) {
    LaunchRecord record = {std::make_shared<Kernel>(Kernel{.pipeline = compiled_[number].get_future()}),
                           {0},
                           {{&from, 0, 4, false}, {&to, 0, 4, true}},
                           {},
                           number,
                           1};
    stream_.launch(record);
  }
  void finish_compiling(int number) { compiled_[number].set_value(std::make_unique<Pipeline>()); }

  Notebook device_;
  Failures failures_;
  Stream stream_{device_, failures_};
  std::array<std::promise<std::unique_ptr<Pipeline>>, 4> compiled_;
  Block a_{{nullptr, 0}}, b_{{nullptr, 8}}, c_{{nullptr, 16}}, d_{{nullptr, 24}};
};

TEST_F(Backlog, CommandsKeepTheirOrderWhicheverKernelIsReadyFirst) {
  launch(1, a_, b_);
  launch(2, b_, c_);
  stream_.submit();
  finish_compiling(2);
  EXPECT_FALSE(stream_.is_done(1));
  EXPECT_EQ(device_.notes, "");
  finish_compiling(1);
  EXPECT_TRUE(stream_.is_done(1));
  EXPECT_EQ(device_.notes, "1|2.");
}

TEST_F(Backlog, AKernelThatFailsSpoilsWhatStemsFromItAndNothingElse) {
  launch(1, a_, b_);
  launch(2, b_, c_);
  launch(3, a_, d_);
  compiled_[1].set_exception(std::make_exception_ptr(std::runtime_error("refused")));
  finish_compiling(2);
  finish_compiling(3);
  stream_.wait(stream_.latest());
  EXPECT_EQ(device_.notes, "|3.");
  EXPECT_TRUE(b_.failure && c_.failure && failures_.take());
  EXPECT_FALSE(a_.failure || d_.failure);
}

TEST_F(Backlog, EncodedLaunchesNeitherPassAWaitingOneNorOutlastABatch) {
  const Pipeline pipeline;
  const auto kernel = std::make_shared<Kernel>(Kernel{.compiled = &pipeline});
  std::array<LaunchRecord, 2> records = {
      {{kernel, {0}, {{&a_, 0, 4, true}}, {}, 7, 7}, {kernel, {0}, {{&a_, 0, 4, false}}, {}, 8, 8}}};
  const EncodedLaunches encoded = stream_.encode(records);
  launch(1, a_, b_);
  EXPECT_FALSE(stream_.run(encoded));
  finish_compiling(1);
  EXPECT_TRUE(stream_.run(encoded));
  finish_compiling(2);
  launch(2, c_, d_);
  stream_.wait(stream_.latest());
  EXPECT_EQ(device_.notes, "(7|8)1|R.|2.");
  records[0].work = int64_t{1} << 40;
  EXPECT_FALSE(stream_.encode(records).commands);
}

}  // namespace
}  // namespace anygpu::queue
