#include "families.h"
#include "ops/packed/packed.h"
#include "queue/tuning_rows.h"

// Every candidate of every family, at sizes that leave ragged edges. All sums are exact in any order.
namespace anygpu::ops {
namespace {

class ProductSchedules : public testing::Test {
 protected:
  // `count` small numbers, laid over the contraction by `strides`.
  View factor(int64_t count, DType dtype, const Dims& strides, int64_t offset = 0) {
    const Floats values = drawn(bits_, count, -2, 2);
    View view = arrays_.emplace_back(array({count}, values, dtype)).view();
    on_host_[view.storage] = values;
    view.strides = strides;
    view.offset = offset;
    return view;
  }

  // A decoded factor's elements are under a null storage.
  float element(const Factor& factor, const Dims& place) const {
    const auto at = [&](const Dims& strides, int64_t offset) {
      return std::inner_product(place.begin(), place.end(), strides.begin(), offset);
    };
    for (const auto& [strides, offset, size] : factor.bounds) {
      if (at(strides, offset) < 0 || at(strides, offset) >= size) return 0;
    }
    return on_host_.at(factor.view.storage).at(at(factor.view.strides, factor.view.offset));
  }

  Floats on_cpu(const Contraction& contraction, int64_t outputs) const {
    const Dims& shape = contraction.shape;
    Floats sums(outputs);
    Dims place(shape.size(), 0);
    for (int64_t n = 0; n < product(shape); ++n) {
      sums.at(
          std::inner_product(place.begin(), place.end(), contraction.output.strides.begin(), int64_t{0})) +=
          element(contraction.left, place) * element(contraction.right, place);
      for (size_t axis = 0; axis < shape.size() && ++place[axis] == shape[axis]; ++axis) place[axis] = 0;
    }
    for (float& sum : sums) sum += kShift;
    return sums;
  }

  // The output has these strides. Those of the candidates that `wanted` picks run, whole and split.
  void check(Contraction contraction, const Dims& strides,
             const std::function<bool(const ProductSchedule&)>& wanted = {}) {
    const int64_t outputs = contraction.count_along(~contraction.depth);
    const Array shift = array({1}, {kShift});
    View everywhere = shift.view();
    everywhere.strides = Dims(strides.size(), 0);
    const Input addend = contraction.finish.operands.add(Operand::element(everywhere));
    contraction.finish.function = [=](Value sum) { return sum + addend; };
    contraction.output = shift.view();
    contraction.output.strides = strides;
    std::vector<std::pair<ProductSchedule, Array>> results;
    for (ProductSchedule schedule : all_candidates(targets_, contraction)) {
      if (wanted && !wanted(schedule)) continue;
      if (auto* tiles = std::get_if<ByTiles>(&schedule)) tiles->splits = splits_;
      if (auto* strips = std::get_if<ByStrips>(&schedule)) strips->splits = splits_;
      // What follows the output must stay as it is.
      const Array out = zeros(gpu(), {outputs + 300}, DType::F32);
      contraction.output = out.view();
      contraction.output.strides = strides;
      contract(gpu(), contraction, schedule);
      results.emplace_back(schedule, out);
    }
    Floats expected = on_cpu(contraction, outputs);
    expected.resize(outputs + 300);
    for (const auto& [schedule, out] : results) EXPECT_TRUE(read(out) == expected) << describe(schedule);
    if (results.empty()) GTEST_SKIP() << "this GPU has no such schedule";
  }

  // Over (batch, row, column, depth).
  Contraction matrices(DType dtype, int64_t rows, int64_t columns, int64_t depth, bool along_depth) {
    const auto of = [&](int64_t lines, size_t axis) {
      Dims strides = {lines * depth, 0, 0, along_depth ? 1 : lines};
      strides[axis] = along_depth ? depth : 1;
      return Factor{factor(2 * lines * depth, dtype, strides)};
    };
    return {{2, rows, columns, depth}, only_axis(1), only_axis(2), only_axis(3), of(rows, 1), of(columns, 2)};
  }

  static bool with_matrices(const ProductSchedule& schedule) {
    return std::holds_alternative<ByTiles>(schedule) && std::get<ByTiles>(schedule).has_matrices;
  }

  static bool with_affordable_matrices(const ProductSchedule& schedule) {
    return with_matrices(schedule) && !(std::get<ByTiles>(schedule).unrolls && compiles_slowly());
  }

  static constexpr float kShift = 3;
  std::vector<Target> targets_ = as_each_family();
  std::mt19937 bits_;
  uint32_t splits_ = 1;
  std::vector<Array> arrays_;
  std::map<const Storage*, Floats> on_host_;
};

TEST_F(ProductSchedules, RegisterTilesInVectors) {
  check(matrices(DType::F32, 132, 140, 44, true), {132 * 140, 140, 1, 0});
}

TEST_F(ProductSchedules, RegisterTilesOfOddSizesSplitAndTransposed) {
  splits_ = 3;
  check(matrices(DType::F32, 131, 133, 53, false), {131 * 133, 1, 131, 0});
}

TEST_F(ProductSchedules, MatrixTilesInVectors) {
  check(matrices(DType::F16, 136, 152, 72, true), {136 * 152, 152, 1, 0}, with_matrices);
}

TEST_F(ProductSchedules, MatrixTilesOfOddSizesSplitAndTransposed) {
  splits_ = 2;
  check(matrices(DType::F16, 131, 133, 77, false), {131 * 133, 1, 131, 0}, with_affordable_matrices);
}

class VariedSchedules : public ProductSchedules {
 protected:
  // The variations that `tune` makes of a family's row, under names that have `word` in them.
  void vary(std::string_view family, std::string_view word) {
    const auto named = std::ranges::find(vulkan::families(), family, [](const vulkan::Family& one) {
      return std::string_view(one.tuning.family);
    });
    targets_.clear();
    for (const auto& [name, target] : queue::tuning_rows(gpu().target(), {&named->tuning, 1})) {
      if (name.find(word) != std::string::npos) targets_.push_back(target);
    }
  }
};

TEST_F(VariedSchedules, PairsAlongTheDepth) {
  vary("GCN", "wide pairs");
  check(matrices(DType::F16, 132, 140, 44, true), {132 * 140, 140, 1, 0});
  vary("RDNA", "/pairs");
  check(matrices(DType::BF16, 131, 133, 45, true), {131 * 133, 133, 1, 0});
}

TEST_F(VariedSchedules, PairsAcrossTheDepth) {
  splits_ = 2;
  vary("GCN", "wide pairs");
  check(matrices(DType::BF16, 131, 133, 53, false), {131 * 133, 1, 131, 0});
  vary("RDNA", "/pairs");
  check(matrices(DType::F16, 132, 140, 52, false), {132 * 140, 140, 1, 0});
}

// Without the feature, they run as its stand-in.
TEST_F(VariedSchedules, DotProducts) {
  vary("GCN", "/pairs");
  for (Target& target : targets_) target.features = (target.features | kDots) & ~kAllOfMatrices;
  const auto with_dots = [](const ProductSchedule& schedule) { return std::get<ByTiles>(schedule).has_dots; };
  check(matrices(DType::F16, 132, 140, 44, true), {132 * 140, 140, 1, 0}, with_dots);
  check(matrices(DType::BF16, 131, 133, 53, false), {131 * 133, 133, 1, 0}, with_dots);
}

TEST_F(VariedSchedules, Padding) {
  vary("GCN", "padding");
  check(matrices(DType::F32, 132, 140, 44, true), {132 * 140, 140, 1, 0});
}

TEST_F(VariedSchedules, MatricesWithPaddingAndInWideGroups) {
  for (const char* word : {"padding", "wide"}) {
    vary("Xe2", word);
    check(matrices(DType::F16, 136, 152, 72, true), {136 * 152, 152, 1, 0}, with_matrices);
  }
}

// Each row of the left factor has a size of its own, and each sum is exact.
TEST_F(ProductSchedules, BfloatsOnHalfMatricesLoseNothing) {
  Target target = gpu().target();
  if (!target.has(kMatrixSubnormals)) GTEST_SKIP() << "this GPU has no such schedule";
  target.features &= ~kBfloatMatrices;
  target.tuning.has_spare_registers = !compiles_slowly();
  target.tuning.products.fewest_lines_as_halves = target.tuning.products.fewest_terms_as_halves = 1;
  constexpr int64_t kRows = 40, kColumns = 48, kDepth = 72;
  // The first two spans fit float16. In the others some rows would lose bits, or overflow.
  for (const auto& [least, most] : {std::pair(-30, -30), {-5, 27}, {-6, 27}, {-90, 0}, {50, 60}}) {
    Floats left = drawn(bits_, kRows * kDepth, 128, 255, 1 / 128.0);
    const Floats right = drawn(bits_, kColumns * kDepth, -8, 8, 0x1p-20);
    Floats expected(kRows * kColumns);
    for (int64_t i = 0; i < kRows * kDepth; ++i) {
      left[i] = std::ldexp(i % 7 == 0 ? 0 : left[i], i / kDepth % 2 == 0 ? least : most);
      for (int64_t j = 0; j < kColumns; ++j)
        expected[i / kDepth * kColumns + j] += left[i] * right[j * kDepth + i % kDepth];
    }
    const Array a = array({kRows, 1, kDepth}, left, DType::BF16),
                b = array({1, kColumns, kDepth}, right, DType::BF16),
                out = zeros(gpu(), {kRows, kColumns, 1}, DType::F32);
    const Contraction product = {.shape = {kRows, kColumns, kDepth},
                                 .rows = only_axis(0),
                                 .columns = only_axis(1),
                                 .depth = only_axis(2),
                                 .left = {a.view()},
                                 .right = {b.view()},
                                 .output = out.view()};
    const ProductSchedule schedule = choose(target, product);
    ASSERT_TRUE(std::get<ByTiles>(schedule).as_halves);
    contract(gpu(), product, schedule);
    EXPECT_TRUE(read(out) == expected) << least << " to " << most;
  }
}

TEST_F(ProductSchedules, TheTileThatTheManualAdds) {
  constexpr std::array kTiles = {
      ProductTile{.rows = 32, .columns = 64, .depth = 16, .threads = 128, .speed = 55}};
  targets_ = {gpu().target()};
  targets_[0].tuning.products.register_tiles = kTiles;
  check(matrices(DType::F32, 37, 70, 21, true), {37 * 70, 70, 1, 0});
}

TEST_F(ProductSchedules, OneRow) { check(matrices(DType::F32, 1, 37, 301, true), {37, 0, 1, 0}); }

TEST_F(ProductSchedules, RunsOfFewRowsOrColumns) {
  const auto by_runs = [](const ProductSchedule& schedule) {
    return std::holds_alternative<ByRuns>(schedule);
  };
  check(matrices(DType::F16, 3, 37, 1032, true), {3 * 37, 37, 1, 0}, by_runs);
  check(matrices(DType::F32, 70, 13, 836, true), {70 * 13, 13, 1, 0}, by_runs);
}

// Over (channel out, channel in, batch, place, tap), with a padding of 2.
TEST_F(ProductSchedules, StripsOfAConvolutionAndOfItsWeightsGradient) {
  constexpr int64_t kPlaces = 29, kTaps = 5;
  const Dims shape = {4, 3, 9, kPlaces, kTaps}, of_weights = {3 * kTaps, kTaps, 0, 0, 1},
             of_output = {kPlaces, 0, 4 * kPlaces, 1, 0};
  const Factor image = {factor(27 * kPlaces, DType::F32, {0, kPlaces, 3 * kPlaces, 1, 1}, -2),
                        {{{0, 0, 0, 1, 1}, -2, kPlaces}}};
  const AxisSet taps = only_axis(1) | only_axis(4), places = only_axis(2) | only_axis(3);
  Contraction forward = {shape, only_axis(0), places, taps, {factor(12 * kTaps, DType::F32, of_weights)},
                         image},
              gradient = {shape, only_axis(0), taps, places, {factor(36 * kPlaces, DType::F32, of_output)},
                          image};
  forward.sliding = gradient.sliding = {.place = 3, .tap = 4, .across = 4, .step = 1, .dilation = 1};
  const auto by_strips = [](const ProductSchedule& schedule) {
    return std::holds_alternative<ByStrips>(schedule);
  };
  check(forward, of_output, by_strips);
  splits_ = 2;
  check(gradient, of_weights, by_strips);
}

class DecodedSchedules : public ProductSchedules {
 protected:
  // Over (the input's row, the weight's row, the weight's column).
  void check_codes(DType dtype, int64_t inputs, int64_t rows, int64_t columns, bool sums_rows,
                   const std::function<bool(const ProductSchedule&)>& wanted) {
    constexpr int64_t kGroup = 32;
    const int64_t count = rows * columns;
    const Floats bytes = drawn(bits_, ceil_div(count, 2), 0, 255), code = drawn(bits_, 16, -3, 3),
                 scales = drawn(bits_, ceil_div(count, kGroup), 1, 3);
    Floats& weights = on_host_[nullptr] = {};
    for (int64_t i = 0; i < count; ++i)
      weights.push_back(code[static_cast<int>(bytes[i / 2]) >> (i % 2 == 0 ? 4 : 0) & 15] *
                        scales[i / kGroup]);
    const Array stored = array({std::ssize(bytes)}, bytes, DType::U8), values = array({16}, code),
                sizes = array({std::ssize(scales)}, scales);
    Decoder decoder =
        PackedMatrix::of({"CODES", {stored, values, sizes}, rows, columns, {1, kGroup}}).decoder;
    decoder.rows = {0, 1, 0};
    decoder.columns = {0, 0, 1};
    const Dims by_rows = {rows, 1, 0}, by_columns = {columns, 0, 1};
    check({.shape = {inputs, rows, columns},
           .rows = only_axis(0),
           .columns = only_axis(sums_rows ? 2 : 1),
           .depth = only_axis(sums_rows ? 1 : 2),
           .left = {factor(inputs * (sums_rows ? rows : columns), dtype, sums_rows ? by_rows : by_columns)},
           .right = {.view = {.dtype = dtype, .strides = {0, columns, 1}}, .decoder = &decoder}},
          sums_rows ? by_columns : by_rows, wanted);
  }

  static bool is_affordable(const ProductSchedule& schedule) {
    const auto* tiles = std::get_if<ByTiles>(&schedule);
    return tiles == nullptr || !compiles_slowly() || (tiles->tile.sums_per_thread() <= 32 && !tiles->unrolls);
  }
};

TEST_F(DecodedSchedules, InRuns) {
  check_codes(DType::F32, 7, 133, 96, false, {});
  check_codes(DType::F16, 7, 133, 96, false, with_affordable_matrices);
}

TEST_F(DecodedSchedules, AWideWeightNeedsNoPartialSumsOnALargeGpu) {
  const Decoder decoder;
  const auto splits = [&](const Target& target, int64_t columns) {
    constexpr int64_t kRows = 40, kDepth = 3072;
    const Contraction product = {
        .shape = {kRows, columns, kDepth},
        .rows = only_axis(0),
        .columns = only_axis(1),
        .depth = only_axis(2),
        .left = {.view = {.dtype = DType::F16, .strides = {kDepth, 0, 1}}},
        .right = {.view = {.dtype = DType::F16, .strides = {0, kDepth, 1}}, .decoder = &decoder},
        .output = {.dtype = DType::F16, .strides = {columns, 1, 0}}};
    return std::get<ByTiles>(choose(target, product)).splits;
  };
  for (Target& target : as_each_family()) {
    target.cores = 132;
    EXPECT_EQ(splits(target, 8192), 1) << target.tuning.family;
    EXPECT_GT(splits(target, 512), 1) << target.tuning.family;
  }
}

TEST_F(DecodedSchedules, ElementByElement) { check_codes(DType::F16, 6, 67, 45, false, is_affordable); }

TEST_F(DecodedSchedules, AcrossTheRuns) { check_codes(DType::F16, 5, 45, 96, true, is_affordable); }

}  // namespace
}  // namespace anygpu::ops
