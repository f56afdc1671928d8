#include "collector.h"
#include "families.h"
#include "kernels/attention/pass.h"

// Every candidate of every family, at sizes that leave ragged edges, and with all of attention's functions.
namespace anygpu::ops {
namespace {

using Pass = AttentionPass;

constexpr int64_t kHeads = 2, kQueries = 139, kKeys = 150, kNarrow = 16;
constexpr float kScale = 0.25, kKeptScale = 1.25;

// A window, which hides whole blocks on both of its sides. The first queries see nothing.
constexpr uint32_t kWindow = 40, kBlind = 3;
auto sees(auto query, auto key) { return key + kBlind <= query && query < key + kWindow; }
auto is_kept(auto head, auto query, auto key) { return (query * 7 + key * key + head) % 5 != 0; }

AttentionFunctions all_functions(const Array& bias) {
  AttentionFunctions functions = {.kept_scale = kKeptScale};
  functions.score = [table = Stored{functions.operands.table(bias.view())}](Value score, Value, Value head,
                                                                            Value, Value key) {
    return Values{score * (score * 0.125 + 1) + table[head * kKeys + key], score * 0.25 + 1};
  };
  functions.mask = [](Value, Value, Value query, Value key) { return sees(query, key); };
  functions.block_mask = [](Value, Value, Value first_query, Value last_query, Value first_key,
                            Value last_key) {
    return Values{first_key + kBlind <= last_query && first_query < last_key + kWindow,
                  sees(first_query, last_key) && sees(last_query, first_key)};
  };
  functions.dropout = [](Value, Value head, Value query, Value key) { return is_kept(head, query, key); };
  return functions;
}

// Two query heads that share their keys, worked out in float64.
struct OnCpu {
  explicit OnCpu(int64_t features) : features(features) {
    for (int64_t row = 0; row < kHeads * kQueries; ++row) add_query(row);
  }

  double dot(const Floats& a, int64_t row, const Floats& b, int64_t other) const {
    return std::inner_product(&a[row * features], &a[row * features] + features, &b[other * features], 0.0);
  }

  void add_to(Floats& sums, int64_t row, double weight, const Floats& terms, int64_t other) const {
    for (int64_t i = 0; i < features; ++i) sums[row * features + i] += weight * terms[other * features + i];
  }

  void add_query(int64_t row) {
    const int64_t head = row / kQueries, query = row % kQueries;
    std::vector<double> p(kKeys), slopes(kKeys), kept(kKeys);
    for (int64_t key = 0; key < kKeys; ++key) {
      const double score = kScale * dot(q, row, k, key);
      p[key] = sees(query, key) ? std::exp(score * (score / 8 + 1) + bias[head * kKeys + key]) : 0;
      slopes[key] = kScale * (score / 4 + 1);
      kept[key] = is_kept(head, query, key) ? kKeptScale : 0;
    }
    const double total = std::accumulate(p.begin(), p.end(), 0.0);
    log_sums.push_back(total == 0 ? INFINITY : std::log(total));
    for (int64_t key = 0; key < kKeys && total > 0; ++key)
      add_to(o, row, (p[key] /= total) * kept[key], v, key);
    dots.push_back(dot(o, row, upstream, row));
    for (int64_t key = 0; key < kKeys; ++key) {
      const double ds = p[key] * (kept[key] * dot(upstream, row, v, key) - dots.back()) * slopes[key];
      add_to(dq, row, ds, k, key);
      add_to(dk, key, ds, q, row);
      add_to(dv, key, p[key] * kept[key], upstream, row);
    }
  }

  Floats rows(int64_t count) { return drawn(bits, count * features, -4, 4, features > 100 ? 0.125 : 0.25); }

  int64_t features;
  std::mt19937 bits;
  Floats q = rows(kHeads * kQueries), k = rows(kKeys), v = rows(kKeys), upstream = rows(kHeads * kQueries),
         bias = drawn(bits, kHeads* kKeys, -8, 8, 0.25);
  Floats o = Floats(q.size()), dq = o, dk = Floats(k.size()), dv = dk, log_sums, dots;
};

class AttentionSchedules : public testing::TestWithParam<std::tuple<DType, int64_t, Pass>> {
 protected:
  struct Result {
    std::string name;
    Array array;
    const Floats& expected;
  };

  View input(const Dims& shape, const Floats& values, DType as) {
    return inputs_.emplace_back(array(shape, values, as)).view();
  }

  // It starts as junk, which a pass must not add to.
  View result(const std::string& name, const Dims& shape, const Floats& expected, DType as) {
    return results_.emplace_back(Result{name, array(shape, Floats(expected.size(), NAN), as), expected})
        .array.view();
  }

  void run(Attention attention, AttentionPass pass, const AttentionSchedule& schedule,
           bool in_spans = false) {
    const std::string name = describe(schedule) + " in " + std::to_string(schedule.splits);
    if (pass == Pass::Output) {
      attention.output = result(name, of_queries_, cpu_.o, dtype_);
      attention.log_sums = result(name, {kHeads * kQueries}, cpu_.log_sums, DType::F32);
    }
    if (pass == Pass::QueryGradient) attention.query_gradient = result(name, of_queries_, cpu_.dq, dtype_);
    if (pass == Pass::KeyGradient || pass == Pass::KeyAndValueGradients)
      attention.key_gradient = result(name, of_keys_, cpu_.dk, dtype_);
    if (pass >= Pass::ValueGradient) attention.value_gradient = result(name, of_keys_, cpu_.dv, dtype_);
    if (!in_spans) return attend(gpu(), attention, pass, schedule);
    // As a long sequence would be. Some rows see nothing of the first span, and some nothing of the second.
    attend_in_spans(gpu(), attention, pass, schedule, 64);
  }

  const DType dtype_ = std::get<0>(GetParam());
  const OnCpu cpu_{std::get<1>(GetParam())};
  const Dims of_queries_ = {1, kHeads, kQueries, cpu_.features}, of_keys_ = {1, 1, kKeys, cpu_.features};
  std::vector<Array> inputs_;
  std::vector<Result> results_;
};

TEST_P(AttentionSchedules, MatchTheCpu) {
  if (cpu_.features > 100 && compiles_slowly()) GTEST_SKIP() << "it is for real GPUs";
  const Array bias = array({kHeads * kKeys}, cpu_.bias);
  const Attention attention = {.batches = 1,
                               .heads = kHeads,
                               .key_heads = 1,
                               .queries = kQueries,
                               .keys = kKeys,
                               .features = cpu_.features,
                               .scale = kScale,
                               .functions = all_functions(bias),
                               .query = input(of_queries_, cpu_.q, dtype_),
                               .key = input(of_keys_, cpu_.k, dtype_),
                               .value = input(of_keys_, cpu_.v, dtype_),
                               .log_sums = input({kHeads * kQueries}, cpu_.log_sums, DType::F32),
                               .output_gradient = input(of_queries_, cpu_.upstream, dtype_),
                               .output_dots = input({kHeads * kQueries}, cpu_.dots, DType::F32)};
  const Pass pass = std::get<2>(GetParam());
  bool is_first = true;
  for (AttentionSchedule schedule : all_candidates(as_each_family(), attention, pass)) {
    const bool is_costly = schedule.has_matrices && schedule.step * (schedule.slice + schedule.held) > 1024;
    if (schedule.has_matrices != (dtype_ != DType::F32) ||
        (is_costly && cpu_.features > kNarrow && compiles_slowly()))
      continue;
    run(attention, pass, schedule);
    if (!std::exchange(is_first, false) && compiles_slowly()) continue;
    schedule.splits = 1;
    run(attention, pass, schedule, true);
    schedule.splits = 3;
    if (pass == Pass::Output) run(attention, pass, schedule);
  }
  if (results_.empty()) GTEST_SKIP() << "this GPU has no such schedule";
  for (const auto& [name, array, expected] : results_) {
    float largest = 0, error = 0;
    for (size_t i = 0; const float x : read(array)) {
      const float wanted = expected[i++];
      if (std::isfinite(wanted)) largest = std::max(largest, std::abs(wanted));
      if (x != wanted) error = std::isnan(x) ? INFINITY : std::max(error, std::abs(x - wanted));
    }
    EXPECT_LE(error, largest * (array.dtype == DType::F32 ? 1e-5 : 2e-3)) << name;
  }
}

// Heads that shared memory holds whole, and ones that take slices and several launches.
INSTANTIATE_TEST_SUITE_P(All, AttentionSchedules,
                         testing::Combine(testing::Values(DType::F32, DType::F16),
                                          testing::Values(kNarrow, 72, 128, 520),
                                          testing::Values(Pass::Output, Pass::QueryGradient,
                                                          Pass::KeyGradient, Pass::ValueGradient,
                                                          Pass::KeyAndValueGradients)));

// Nothing runs, so this can have the matrices and the shared memory of other GPUs.
TEST(AttentionSchedule, KeepsWithinSharedMemory) {
  for (const vulkan::Family& family : vulkan::families()) {
    const uint32_t lanes = family.matrix_subgroup, rows = lanes == 32 ? 16 : 8, columns = lanes == 8 ? 8 : 16;
    const uint32_t matrices =
        family.tuning.attention.matrix_registers > 0 ? kHalfMatrices | kMatrixElements : 0;
    for (const uint32_t bytes : {16384, 32768, 49152}) {
      Collector collector({.features = kVectors | matrices,
                           .is_web = false,
                           .max_buffers = UINT32_MAX,
                           .shared_bytes = bytes,
                           .subgroup_size = lanes,
                           .matrix_rows = rows,
                           .matrix_columns = columns,
                           .matrix_depth = columns,
                           .tuning = family.tuning});
      const Storage storage = {&collector};
      const View view = {&storage, DType::F16, 0, {0, 0, 0, 1}}, floats = {&storage, DType::F32};
      for (const int64_t features : {32, 128}) {
        const Attention attention = {.batches = 1,
                                     .heads = 1,
                                     .key_heads = 1,
                                     .queries = 9,
                                     .keys = 9,
                                     .features = features,
                                     .scale = 1,
                                     .query = view,
                                     .key = view,
                                     .value = view,
                                     .output = view,
                                     .log_sums = floats,
                                     .output_gradient = view,
                                     .output_dots = floats,
                                     .query_gradient = view,
                                     .key_gradient = view,
                                     .value_gradient = view};
        EXPECT_NO_THROW(attend(collector, attention)) << family.tuning.family << " " << bytes;
        EXPECT_NO_THROW(attend_backward(collector, attention)) << family.tuning.family << " " << bytes;
      }
      for (const Collector::Record& record : collector.records) {
        uint32_t used = 0;
        for (const auto& [type, count, width] : record.program.shared) used += size_of(type) * count * width;
        EXPECT_LE(used, bytes) << family.tuning.family;
      }
    }
  }
}

}  // namespace
}  // namespace anygpu::ops
