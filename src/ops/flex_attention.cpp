#include "ops/attention.h"
#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

using Lines = ScalarProgram::Lines;

Dims shape_of_scores(const DotProductAttention& inputs) {
  return {inputs.query.size(0), inputs.query.size(1), inputs.query.size(2), inputs.key.size(2)};
}

// Some outputs of the program, as one of attention's functions.
class Outputs final : public Composite {
 public:
  Outputs(const ScalarProgram& program, std::initializer_list<std::string_view> names, bool reports)
      : program_(program), reports_(reports) {
    for (const std::string_view name : names) {
      for (const Lines& output : program.outputs(name)) lines_.push_back(output[0]);
    }
  }

  std::optional<Function> function() const {
    return lines_.empty() ? std::nullopt : std::optional(Function(*this));
  }

  Values call(const Arguments& arguments) const override {
    Values handed = arguments.handed, results;
    const bool is_mask = handed.size() == 4;
    if (is_mask) handed.insert(handed.begin(), constant(Type::F32, 0));
    ScalarProgram::Run run(program_, handed);
    for (const uint32_t line : lines_) results.push_back(run.value(line));
    if (reports_) results.push_back(run.has_failed());
    return results;
  }

  void identify(Signature& signature) const override {
    signature.add(lines_, reports_);
    program_.identify(signature);
  }

  size_t length() const override { return 1; }

 private:
  const ScalarProgram& program_;
  Lines lines_;
  bool reports_;
};

// Sums the gradients of the captured tensors in atomic additions. All scores may meet in a few elements, so a
// small tensor has many copies of its sums: threads then seldom wait for each other, and sums stay short.
class TableGradients final : public Composite {
 public:
  TableGradients(const ScalarProgram& program, const std::vector<Output>& gradients, const Dims& scores,
                 Operands& operands)
      : program_(program),
        partials_(program.outputs("partial")),
        gradients_(gradients),
        sums_(gradients.size()),
        handles_(gradients.size()) {
    if (partials_.empty()) return;
    heads_ = operands.add(Operand::word(scores[1]));
    queries_ = operands.add(Operand::word(scores[2]));
    for (const Lines& partial : partials_) {
      const size_t table = program.table_of(partial[0]);
      const Output& gradient = gradients.at(table);
      if (sums_[table].exists()) continue;
      const int64_t most = std::min(kMostSums, product(scores) / kTermsOfASum) / gradient.count();
      const auto copies =
          static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(most, 1))));
      sums_[table] = zeros(gradient.launcher(), {gradient.count(), copies}, DType::F32);
      Handles& handles = handles_[table];
      handles.sums = operands.output_table(sums_[table].view());
      handles.copies = operands.add(Operand::word(copies));
      for (const int64_t size : gradient.shape) handles.sizes.push_back(operands.add(Operand::word(size)));
    }
  }

  std::optional<Function> function() const {
    return partials_.empty() ? std::nullopt : std::optional(Function(*this));
  }

  void add_up_copies() const {
    for (size_t table = 0; table < sums_.size(); ++table) {
      if (sums_[table].exists())
        fold(gradients_[table].reshape({sums_[table].size(0)}), sums_[table], only_axis(1), Fold::Sum,
             DType::F32);
    }
  }

  Values call(const Arguments& arguments) const override {
    const Values& handed = arguments.handed;
    const Value query = (handed[1] * heads_ + handed[2]) * queries_ + handed[3],
                copy = query * kCopiesOfAQuery + handed[4] % kCopiesOfAQuery, gradient = handed[5];
    ScalarProgram::Run run(program_, handed);
    for (const Lines& partial : partials_) {
      const Handles& handles = handles_[program_.table_of(partial[0])];
      Value element = u32(0);
      for (size_t axis = 0; const Value index : run.indices(partial[0]))
        element = element * handles.sizes[axis++] + index;
      handles.sums.add(element * handles.copies + (copy & (handles.copies - 1)),
                       gradient * math::cast(run.value(partial.back()), Type::F32));
    }
    return {};
  }

  void identify(Signature& signature) const override {
    signature.add(heads_, queries_);
    for (const Handles& handles : handles_) signature.add(handles);
    program_.identify(signature);
  }

  size_t length() const override { return 1; }

 private:
  static constexpr int64_t kMostSums = 1 << 20, kTermsOfASum = 64;
  static constexpr uint32_t kCopiesOfAQuery = 8;

  struct Handles {
    OutputTable sums;
    Input copies;
    Few<Input, 8> sizes;
  };

  const ScalarProgram& program_;
  std::vector<Lines> partials_;
  const std::vector<Output>& gradients_;
  std::vector<Array> sums_;  // by table, over (element, copy)
  std::vector<Handles> handles_;
  Input heads_, queries_;
};

Dims limits_of_arguments(const DotProductAttention& inputs) {
  const Dims scores = shape_of_scores(inputs);
  return {1, scores[0], scores[1], scores[2], scores[3]};
}

// Its second value is for a pass that asks about bad data.
Values shows_all() { return {constant(Type::Bool, 1), constant(Type::Bool, 0)}; }

// Keeps what attention's functions refer to. The forward pass alone reports bad indices.
struct Traced {
  Traced(const FlexAttention& inputs, bool is_backward)
      : program(inputs.program, limits_of_arguments(inputs), size_of(inputs.query.dtype) == 2,
                functions.operands),
        reports(!is_backward && program.may_fail()),
        score(is_backward ? Outputs(program, {"score", "slope"}, false)
                          : Outputs(program, {"score"}, reports)),
        mask(program, {"mask"}, reports) {
    functions.score = score.function();
    functions.mask = mask.function();
    if (reports) {
      functions.bad_data = functions.operands.check(
          inputs.query.launcher().fault("in flex_attention's score_mod or mask_mod, an index is out of "
                                        "bounds, or an integer is divided by zero",
                                        true));
    }
    if (!inputs.blocks) return;
    if (!functions.mask) functions.mask = shows_all;
    blocks.emplace(shape_of_scores(inputs), *inputs.blocks).apply_to(functions);
    functions.block_queries = inputs.blocks->block_queries;
    functions.block_keys = inputs.blocks->block_keys;
  }
  Traced(const Traced&) = delete;

  AttentionFunctions functions;
  ScalarProgram program;
  bool reports;
  Outputs score, mask;
  std::optional<BlockTable> blocks;
};

}  // namespace

void flex_attention(const AttentionResults& results, const Output& log2_sums, const Output& maxima,
                    const FlexAttention& inputs) {
  const Traced traced(inputs, false);
  const Array peaks = maxima.exists() ? zeros(maxima.launcher(), maxima.shape, DType::U32) : Array();
  attend_with(traced.functions, results, inputs, peaks);
  Domain each(log2_sums);
  const Input log_sum = each.element(results.log_sums);
  each.map({log2_sums}, [=] { return select(is_inf(log_sum), -INFINITY, log_sum * std::numbers::log2e); });
  if (!maxima.exists()) return;
  each.map({maxima}, [=, peak = each.element(peaks)] {
    return select(is_nan(log_sum), log_sum, peak_score(peak) * std::numbers::log2e);
  });
}

void flex_attention_backward(const AttentionGradients& gradients, const std::vector<Output>& of_tables,
                             const AttentionResults& upstream, const AttentionResults& results,
                             const FlexAttention& inputs) {
  Traced traced(inputs, true);
  const TableGradients tables(traced.program, of_tables, shape_of_scores(inputs), traced.functions.operands);
  traced.functions.score_gradient = tables.function();
  Array of_log_sums;
  if (upstream.log_sums.exists()) {
    Domain each(of_log_sums = empty_like(results.log_sums));
    each.map({of_log_sums},
             [x = each.element(upstream.log_sums, DType::F32)] { return x * std::numbers::log2e; });
  }
  attend_backward_with(traced.functions, gradients, {upstream.out, of_log_sums}, results, inputs);
  tables.add_up_copies();
}

}  // namespace anygpu::ops
