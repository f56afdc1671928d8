#include "families.h"
#include "kernels/attention/attention.h"

// The tuner swaps a schedule for a rival unasked, so rivals must agree in every bit, where sums do round.
namespace anygpu::ops {
namespace {

class Rivals : public testing::TestWithParam<DType> {
 protected:
  View noise(const Dims& shape, DType dtype) {
    const Floats values = drawn(bits_, product(shape), -999, 999, 1.0F / 997);
    return arrays_.emplace_back(array(shape, values, dtype)).view();
  }

  // On lavapipe 16 bits get only its own row, since others' matrices take it too long to compile.
  std::vector<Target> targets() const {
    if (GetParam() == DType::F32 || !compiles_slowly()) return as_each_family();
    Target plain = gpu().target();
    plain.features &= ~kAllOfMatrices;
    return {gpu().target(), plain};
  }

  // Runs each schedule once. `run` gives the results.
  template <class Schedule>
  void compare(const Schedule& own, const std::vector<Schedule>& rivals,
               const std::function<std::vector<Floats>(const Schedule&)>& run) {
    const auto results = [&](const Schedule& schedule) -> const std::vector<Floats>& {
      auto& known = results_[describe(schedule)];
      return known.empty() ? known = run(schedule) : known;
    };
    for (const Schedule& rival : rivals) {
      EXPECT_TRUE(results(rival) == results(own)) << describe(rival) << " against " << describe(own);
      ++pairs_;
    }
  }

  void TearDown() override {
    if (pairs_ == 0 && GetParam() != DType::F32) GTEST_SKIP() << "this GPU has no such rivals";
    EXPECT_GT(pairs_, 0);
  }

  std::mt19937 bits_;
  std::vector<Array> arrays_;
  std::map<std::string, std::vector<Floats>> results_;
  int pairs_ = 0;
};

TEST_P(Rivals, OfAProduct) {
  constexpr int64_t kRows = 136, kColumns = 72;
  for (const auto [depth, splits] : {std::pair<int64_t, uint32_t>(88, 1), {192, 2}, {184, 3}}) {
    Contraction problem = {{kRows, kColumns, depth}, only_axis(0), only_axis(1), only_axis(2)};
    problem.left.view = noise({kRows, depth}, GetParam());
    problem.right.view = noise({kColumns, depth}, GetParam());
    problem.left.view.strides = {depth, 0, 1};
    problem.right.view.strides = {0, depth, 1};
    const Array out = floats({kRows, kColumns});
    problem.output = out.view();
    problem.output.strides = {kColumns, 1, 0};
    results_.clear();
    for (const Target& target : targets()) {
      ProductSchedule own = choose(target, problem);
      std::get<ByTiles>(own).splits = splits;
      compare<ProductSchedule>(own, rivals(target, problem, own), [&](const ProductSchedule& schedule) {
        contract(gpu(), problem, schedule);
        return std::vector<Floats>{read(out)};
      });
    }
  }
}

TEST_P(Rivals, OfAttention) {
  constexpr int64_t kLength = 150, kFeatures = 16;
  const Dims shape = {1, 1, kLength, kFeatures};
  const auto sequence = [&] { return noise(shape, GetParam()); };
  Attention problem = {1, 1, 1, kLength, kLength, kFeatures, 1.5, {}, sequence(), sequence(), sequence()};
  problem.output_gradient = sequence();
  problem.log_sums = noise({kLength}, DType::F32);
  problem.output_dots = noise({kLength}, DType::F32);
  using enum AttentionPass;
  for (const AttentionPass pass : {Output, QueryGradient, KeyAndValueGradients}) {
    const auto run = [&](const AttentionSchedule& schedule) {
      Attention copy = problem;
      std::vector<Array> results;
      for (View* view : results_of(copy, pass)) {
        const bool has_rows = view != &copy.log_sums;
        *view = results.emplace_back(has_rows ? empty(gpu(), shape, GetParam()) : floats({kLength})).view();
      }
      attend(gpu(), copy, pass, schedule);
      std::vector<Floats> values;
      std::ranges::transform(results, std::back_inserter(values), [](const Array& one) { return read(one); });
      return values;
    };
    results_.clear();
    for (const Target& target : targets()) {
      if (candidates(target, problem, pass).empty()) continue;
      const AttentionSchedule own = choose(target, problem, pass);
      compare<AttentionSchedule>(own, rivals(target, problem, {pass, own}), run);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, Rivals, testing::Values(DType::F32, DType::F16));

}  // namespace
}  // namespace anygpu::ops
