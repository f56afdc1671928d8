#include <gtest/gtest.h>

#include "arrays.h"
#include "ops/activations.h"
#include "ops/linalg/linalg.h"
#include "ops/lookup.h"
#include "ops/normalization.h"
#include "ops/packed/packed.h"
#include "ops/products.h"
#include "ops/random.h"
#include "ops/recurrent.h"
#include "ops/reductions.h"
#include "ops/resampling.h"
#include "ops/sorting.h"
#include "ops/training.h"

// Each family of operators on the first GPU, with no PyTorch in the process.
namespace anygpu::ops {
namespace {

void expect_near(const Array& array, const Floats& expected) {
  const Floats values = read(array);
  ASSERT_EQ(values.size(), expected.size());
  for (size_t i = 0; i < values.size(); ++i) EXPECT_NEAR(values[i], expected[i], 1e-4) << "at " << i;
}

TEST(Ops, ViewsShareMemoryAndFlattenCopiesOnlyIfItMust) {
  const Array x = array({2, 3}, {0, 1, 2, 3, 4, 5});
  EXPECT_EQ(read(x.move_axis(0, -1)), (Floats{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(read(x.flip(1).slice(1, 1)), (Floats{1, 0, 4, 3}));
  EXPECT_EQ(read(x.select(1, 2)), (Floats{2, 5}));
  EXPECT_EQ(flatten(x.unsqueeze(1), 0, -1).storage, x.storage);
  EXPECT_EQ(read(flatten(x.slice(1, 1), 0, -1)), (Floats{1, 2, 4, 5}));
}

TEST(Ops, ACapturedChoiceMakesAKernelAndAnOperandDoesNot) {
  const Array x = array({2}, {-2, 3}), out = floats({2});
  const auto compiles_for = [&](bool leaks, double slope, const Floats& expected) {
    const int64_t before = gpu().counts().compiles;
    Domain each(out);
    const Input element = each.element(x), factor = each.number(slope, x.dtype);
    each.map({out}, [=] { return leaks ? leaky_relu(element, factor) : element * factor; });
    EXPECT_EQ(read(out), expected);
    return gpu().counts().compiles - before;
  };
  EXPECT_EQ(compiles_for(true, 0.5, {-1, 3}), 1);
  EXPECT_EQ(compiles_for(true, 2, {-4, 3}), 0);
  EXPECT_EQ(compiles_for(false, 2, {-4, 6}), 1);
}

TEST(Ops, Reductions) {
  const Array x = array({2, 3}, {3, 0, 4, 1, 8, 3}), out = floats({2}), other = floats({2});
  mean(out, x.slice(1, 1), only_axis(1));
  EXPECT_EQ(read(out), (Floats{2, 5.5}));
  norm(out, x.shape, x, 1, only_axis(1));
  EXPECT_EQ(read(out), (Floats{7, 12}));
  variance(out, other, x, only_axis(1), 2, false);
  expect_near(out, {13.0F / 3, 13});
  arg_extreme(out, other, x, 1, Fold::ArgMax);
  EXPECT_EQ(read(other), (Floats{2, 1}));
}

TEST(Ops, LayerNormAndSoftmax) {
  const Array x = array({2, 2}, {1, 3, 10, -10}), out = floats({2, 2}), means = floats({2});
  normalize(out, {.mean = means}, x, only_axis(1), {array({2}, {2, 3}), array({2}, {10, 20})}, 0);
  expect_near(out, {8, 23, 12, 17});
  expect_near(means, {2, 0});
  softmax(out, array({2, 2}, {0, std::log(3.0F), -INFINITY, -INFINITY}), only_axis(1), Softmax::Safe);
  expect_near(out, {0.25, 0.75, 0, 0});
}

TEST(Ops, ProductsAndConvolution) {
  const Array a = array({2, 2}, {1, 2, 3, 4}), out = floats({2, 2}), line = floats({1, 1, 3});
  matmul(out, a, a.move_axis(0, 1), {Number(2).as(a.dtype), array({2}, {100, 200}), Number(1).as(a.dtype)});
  EXPECT_EQ(read(out), (Floats{110, 222, 122, 250}));
  convolve(line, array({1, 1, 5}, {1, 2, 3, 4, 5}), array({1, 1, 3}, {1, 10, 100}), {}, {{2}, {1}, {1}});
  EXPECT_EQ(read(line), (Floats{210, 432, 54}));
}

TEST(Ops, PoolingPaddingAndInterpolation) {
  const Array x = array({1, 4}, {1, 5, 2, 4}), two = floats({1, 2}), places = floats({1, 2}),
              six = floats({1, 6});
  max_pool(two, places, x, {1, {{2, 2}}});
  EXPECT_EQ(read(two), (Floats{5, 4}));
  EXPECT_EQ(read(places), (Floats{1, 3}));
  pad(six, x, {2}, true, false);
  EXPECT_EQ(read(six), (Floats{2, 5, 1, 5, 2, 4}));
  interpolate(two, x, {{Filter::Linear, 4, 2, DType::F32, 2}}, false);
  EXPECT_EQ(read(two), (Floats{3, 3}));
}

TEST(Ops, SortingAndSegments) {
  const Array x = array({5}, {4, 1, 4, 0, 2}), sums = floats({2});
  EXPECT_EQ(read(sort(x, true).indices), (Floats{0, 2, 4, 1, 3}));
  reduce_segments(sums, {Pooling::Sum, x, array({3}, {0, 2, 5}, DType::I64), 0, {}});
  EXPECT_EQ(read(sums), (Floats{5, 6}));
}

TEST(Ops, AScatterAddsAndReportsABadIndex) {
  const Array table = zeros(gpu(), {3}, DType::F32), values = array({3}, {1, 2, 4});
  const auto add_at = [&](const Floats& places) {
    const Array index = array({3}, places, DType::I64);
    Lookup("index_add", table, 0, {3}, index.element(1)).scatter(values.element(1), Combine::Add);
  };
  add_at({2, 0, 2});
  EXPECT_EQ(read(table), (Floats{2, 0, 5}));
  add_at({1, 3, 1});
  EXPECT_THROW(read(table), queue::Fault);
  EXPECT_EQ(read(table), (Floats{2, 5, 5}));
}

TEST(Ops, ARecurrenceLeavesAFinishedSequenceAlone) {
  const Array out = floats({3, 1}), hidden = array({2, 1}, {1, 2}), before = floats({3, 1}),
              of_product = floats({3, 1}), of_hidden = array({2, 1}, {0, 1});
  const std::array<int64_t, 2> batch_sizes = {2, 1};
  const Recurrence layer = {Cell::Relu, array({3, 1}, {1, -9, 3}), array({1, 1}, {2}), {}, batch_sizes,
                            false};
  recur(out, {hidden, {}}, {before, {}}, layer);
  EXPECT_EQ(read(out), (Floats{3, 0, 9}));
  EXPECT_EQ(read(hidden), (Floats{9, 0}));
  recur_backward(of_product, {}, {of_hidden, {}}, array({3, 1}, {1, 1, 1}), {before, {}}, layer);
  EXPECT_EQ(read(of_product), (Floats{3, 0, 1}));
  EXPECT_EQ(read(of_hidden), (Floats{6, 0}));
}

TEST(Ops, ALossAndAnOptimizer) {
  const Array loss = floats({}), weight = floats({}), parameter = array({2}, {1, 1});
  nll_loss(loss, weight, array({3, 2}, {-1, -2, -3, -4, -5, -6}),
           {array({3}, {1, -100, 0}, DType::I64), {}, -100}, Reduce::Mean);
  EXPECT_EQ(read(loss), (Floats{3.5}));
  take_step({parameter, array({2}, {5, -0.5}), {0.25, DType::F32}, 0, false},
            Adam{zeros(gpu(), {2}, DType::F32),
                 zeros(gpu(), {2}, DType::F32),
                 {},
                 {1, DType::F32},
                 0.9,
                 0.99,
                 0,
                 false});
  expect_near(parameter, {0.75, 1.25});
}

TEST(Ops, ATransformOfPrimeLengthComesBack) {
  constexpr int64_t kLength = 131;
  const Array signal = floats({kLength}), half = empty(gpu(), {kLength / 2 + 1}, DType::C64),
              back = floats({kLength});
  sample(signal, {{7, DType::U64}, {0, DType::U64}}, Distribution::Normal, 3, 1);
  const Floats samples = read(signal);
  fft(half, signal, {0}, true, 1.0 / kLength);
  expect_near(half.slice(0, 0, 1), {std::accumulate(samples.begin(), samples.end(), 0.0F) / kLength});
  EXPECT_NEAR(read(half)[0], 3, 0.5);
  inverse_real_fft(back, half, 0, 1);
  expect_near(back, samples);
}

TEST(Ops, Factorizations) {
  const auto matrix = [] { return array({1, 2, 2}, {4, 6, 6, 13}); };
  const Array info = zeros(gpu(), {1}, DType::I32), pivots = empty(gpu(), {1, 2}, DType::I32);
  const Array lower = matrix(), factors = matrix(), sides = array({1, 2, 1}, {-2, -7}),
              values = floats({1, 2});
  cholesky(lower, info);
  expect_near(lower.select(1, 1), {3, 2});
  lu_factor(factors, pivots, info, true);
  EXPECT_EQ(read(pivots), (Floats{2, 2}));
  lu_solve(sides, factors, pivots, false);
  expect_near(sides, {1, -1});
  eigh(values, Array(), info, matrix());
  expect_near(values, {1, 16});
  svd(Array(), values, Array(), info, matrix());
  expect_near(values, {16, 1});
  cholesky(array({1, 2, 2}, {1, 2, 2, 1}), info);
  EXPECT_EQ(read(info), (Floats{2}));
}

TEST(Ops, PackedWeightsGiveOneAnswerByRunsAndByTiles) {
  const Array bytes = array({2, 4}, {1, 2, 3, 4, -128, 127, 0, -1}, DType::I8);
  const PackedMatrix weight = PackedMatrix::of({"BYTES", {bytes}, 2, 4});
  for (const int64_t rows : {1, 17}) {
    const Array out = floats({rows, 2});
    packed_linear(out, array({rows, 4}, Floats(4 * rows, 2)), weight,
                  {{.column_scales = array({2}, {0.5, 3})}});
    EXPECT_EQ(read(out.select(0, rows - 1)), (Floats{10, -12}));
  }
}

}  // namespace
}  // namespace anygpu::ops
