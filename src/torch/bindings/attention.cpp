#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "ops/attention.h"
#include "torch/registry.h"

namespace anygpu::backend::attention {
namespace {

// torch.compile asks this too, with symbolic sizes.
bool fit_together(T query, T key, T value, T bias, bool grouped) {
  const auto is_plain = [&](T x) {
    return !x.is_nested() && x.dim() == 4 && x.sym_numel() > 0 && x.dtype() == query.dtype();
  };
  if (!is_plain(query) || !is_plain(key) || !is_plain(value) || !is_in(kFloat, query.scalar_type()))
    return false;
  const bool heads_match =
      grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1);
  if (key.sym_sizes() != value.sym_sizes() || query.sym_size(0) != key.sym_size(0) ||
      query.sym_size(3) != key.sym_size(3) || !heads_match)
    return false;
  const std::array scores = {query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
  return !bias.defined() || at::is_expandable_to(bias.sym_sizes(), c10::SymIntArrayRef(scores));
}

bool has_kernel(T query) {
  return query.scalar_type() != at::kDouble &&
         can_attend(queue_of(query).target(), query.sym_size(3).guard_int(__FILE__, __LINE__));
}

// What the fused kernels cannot take, PyTorch composes from products and a softmax, still on the device.
int64_t choose_backend(T query, T key, T value, Optional mask, double dropout, bool causal,
                       std::optional<double>, bool grouped) {
  const Tensor bias = given(mask);
  const auto learns = [](T x) { return at::GradMode::is_enabled() && x.defined() && x.requires_grad(); };
  const at::Context& context = at::globalContext();
  const bool allowed = context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
                       context.userEnabledMemEfficientSDP();
  // PyTorch's composition gives a contiguous result, where the CPU's kernel keeps the query's layout.
  const auto keeps_layout = [&] {
    return dropout == 0 && query.sym_stride(3) == 1 && !query.is_contiguous();
  };
  // An export would repeat one call's dropout.
  const bool fused = allowed && !(dropout > 0 && queue_of(query).is_recording()) && !learns(bias) &&
                     !(causal && bias.defined()) &&
                     std::ranges::none_of(std::array{query, key, value, bias}, is_transformed) &&
                     fit_together(query, key, value, bias, grouped) && (has_kernel(query) || keeps_layout());
  return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

// Heads stay interleaved if the model's are, so that merging them afterwards copies nothing.
Tensor result_like(T model) {
  return at::empty_like(model,
                        model.stride(3) == 1 ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous);
}

// Each is one number, on the host or on a device: a hook for saved tensors may have moved it. The options
// borrow the result.
Tensor seed_dropout(ops::AttentionOptions& options, c10::Device device, T seed, T offset) {
  if (seed.is_cpu() && offset.is_cpu()) {
    options.seed = seed.item<int64_t>();
    options.offset = offset.item<int64_t>();
    return {};
  }
  Tensor generator = empty({2}, at::device(device).dtype(at::kLong));
  generator[0].fill_(seed);
  generator[1].fill_(offset);
  options.generator = bits_of(generator, false).view();
  return generator;
}

// Keeps the tensors that its inputs borrow.
struct Problem {
  Problem(T query, T key, T value, T mask, double dropout, bool causal, std::optional<double> scale)
      : device(query.device()) {
    TORCH_CHECK(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1, but got ",
                dropout);
    TORCH_CHECK(fit_together(query, key, value, mask, true) && has_kernel(query),
                "anygpu's fused attention does not take these tensors; call scaled_dot_product_attention");
    bias = !mask.defined() || mask.dtype() == query.dtype() ? mask : mask.to(at::kFloat);
    const auto factor = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3))));
    inputs = {{factor, static_cast<float>(dropout), causal}, query, key, value, bias};
  }

  void draw_from(T seed, T offset) { generator = seed_dropout(inputs, device, seed, offset); }

  c10::Device device;
  Tensor bias, generator;
  ops::DotProductAttention inputs = {};
};

// The seed and the offset. In a graph they are known only when it is replayed.
std::pair<Tensor, Tensor> draw(T query, bool drops) {
  const auto on_host = [](uint64_t word) { return at::scalar_tensor(static_cast<int64_t>(word), at::kLong); };
  const c10::DeviceIndex device = query.device().index();
  if (drops && queue_of(query).is_capturing()) {
    const auto [state, skipped] = next_captured_draw(default_generator(device), device);
    return {state[0].clone(), state[1].add(static_cast<int64_t>(skipped))};
  }
  const auto [seed, offset] = drops ? next_stream({}, device) : std::pair<uint64_t, uint64_t>();
  return {on_host(seed), on_host(offset)};
}

// Attention from plain operators, with a key and a value for each of the query's heads.
struct Composed {
  Composed(T query, T key, T value, T bias, bool causal, std::optional<double> scale)
      : sharing(query.size(1) / key.size(1)), factor(scale.value_or(1 / std::sqrt(query.size(3)))) {
    const ScalarType dtype = math_dtype(query.scalar_type());
    const auto repeated = [&](T x) { return sharing == 1 ? x : x.repeat_interleave(sharing, 1); };
    q = query.to(dtype).mul(factor);
    k = repeated(key.to(dtype));
    v = repeated(value.to(dtype));
    scores = q.matmul(k.mT());
    if (bias.defined()) scores = scores.add(bias);
    if (causal)
      scores = scores.masked_fill(at::ones(scores.sizes().slice(2), q.options().dtype(at::kBool)).triu(1),
                                  -INFINITY);
  }

  NoAutocast no_autocast;
  int64_t sharing;
  double factor;
  Tensor q, k, v, scores;
};

auto forward(T query, T key, T value, Optional bias, double dropout, bool causal, bool,
             std::optional<double> scale) {
  const Tensor out = result_like(query),
               log_sums = empty(query.sizes().slice(0, 3), query.options().dtype(at::kFloat));
  const auto [seed, offset] = draw(query, dropout > 0);
  if (dropout == 0 && fit_together(query, key, value, given(bias), true) && !has_kernel(query)) {
    const Composed composed(query, key, value, given(bias), causal, scale);
    log_sums.copy_(composed.scores.logsumexp(-1));
    out.copy_(at::_safe_softmax(composed.scores, -1).matmul(composed.v));
  } else {
    Problem problem(query, key, value, given(bias), dropout, causal, scale);
    problem.draw_from(seed, offset);
    ops::attention(out, log_sums, problem.inputs);
  }
  return std::tuple(out, log_sums, Tensor(), Tensor(), c10::SymInt(query.size(2)), c10::SymInt(key.size(2)),
                    seed, offset, Tensor());
}

using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// `kept` holds dropout's factors, if there are any.
Gradients composed_gradients(T grad, Composed composed, T kept) {
  const auto dropped = [&](T x) { return kept.defined() ? x.mul(kept) : x; };
  const auto shared = [&](T x) { return x.unflatten(1, {-1, composed.sharing}).sum(2).to(grad.dtype()); };
  const Tensor g = grad.to(composed.q.dtype()),
               weights = at::_safe_softmax(std::exchange(composed.scores, {}), -1),
               terms = dropped(g.matmul(composed.v.mT())).mul(weights),
               of_scores = terms.sub(weights.mul(terms.sum(-1, true)));
  return {of_scores.matmul(composed.k).mul(composed.factor).to(grad.dtype()),
          shared(of_scores.mT().matmul(composed.q)), shared(dropped(weights).mT().matmul(g)), Tensor()};
}

Gradients backward(T grad, T query, T key, T value, T bias, std::array<bool, 4> wanted, T out, T log_sums, T,
                   T, c10::SymInt, c10::SymInt, double dropout, bool causal, T seed, T offset,
                   std::optional<double> scale) {
  TORCH_CHECK(!wanted[3], "anygpu's fused attention gives no gradient for its mask");
  const Tensor of_query = result_like(query), of_key = result_like(key), of_value = result_like(value);
  if (dropout == 0 && fit_together(query, key, value, bias, true) && !has_kernel(query)) {
    const auto [q, k, v, none] = composed_gradients(grad, {query, key, value, bias, causal, scale}, {});
    return {of_query.copy_(q), of_key.copy_(k), of_value.copy_(v), none};
  }
  Problem problem(query, key, value, bias, dropout, causal, scale);
  if (dropout > 0) problem.draw_from(seed, offset);
  ops::attention_backward(of_query, of_key, of_value, grad, out, log_sums, problem.inputs);
  return {of_query, of_key, of_value, Tensor()};
}

// The gradients from plain operators, for a caller that will differentiate them in turn.
Gradients differentiable_backward(T grad, T query, T key, T value, T bias, std::array<bool, 4> wanted, T out,
                                  T log_sums, T query_starts, T key_starts, c10::SymInt queries,
                                  c10::SymInt keys, double dropout, bool causal, T seed, T offset,
                                  std::optional<double> scale) {
  if (!is_transformed(grad) && !at::GradMode::is_enabled()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return at::_scaled_dot_product_fused_attention_overrideable_backward_symint(
        grad, query, key, value, bias, wanted, out, log_sums, query_starts, key_starts, std::move(queries),
        std::move(keys), dropout, causal, seed, offset, scale);
  }
  Tensor kept;
  if (dropout > 0) {
    Problem problem(query, key, value, bias, dropout, causal, scale);
    problem.draw_from(seed, offset);
    kept =
        empty({query.size(0), query.size(1), query.size(2), key.size(2)}, query.options().dtype(at::kFloat));
    ops::attention_dropout(kept, problem.inputs);
  }
  return composed_gradients(grad, {query, key, value, bias, causal, scale}, kept);
}

// The operators below are for flex_attention, varlen_attn and jagged tensors.

// The CPU has none of them, so Python hears of a call that has no kernel.
template <class Action>
auto or_not_implemented(const char* name, const Action& action) {
  const queue::OperatorScope scope(name);
  try {
    return with_torch_errors(action);
  } catch (const lang::Unsupported& why) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, why.what());
  }
}

ops::DotProductAttention checked_inputs(T query, T key, T value, double scale) {
  TORCH_CHECK(
      query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && query.size(0) == key.size(0) &&
          key.sizes().slice(0, 3) == value.sizes().slice(0, 3) && query.size(3) == key.size(3) &&
          key.size(1) > 0 && query.size(1) % key.size(1) == 0,
      "attention's query, key and value do not fit together: as (batch, head, position, feature), they are ",
      query.sizes(), ", ", key.sizes(), " and ", value.sizes());
  expect(query.dtype() == key.dtype() && query.dtype() == value.dtype() &&
             is_in(kFloat, query.scalar_type()) && query.scalar_type() != at::kDouble,
         "the query, key and value are not all float16, bfloat16 or float32");
  expect(query.numel() > 0 && key.numel() > 0 && value.numel() > 0, "the query, key or value is empty");
  expect(has_kernel(query) && has_kernel(value), "this GPU has no kernel for such heads");
  return {{static_cast<float>(scale), 0, false}, query, key, value};
}

ops::AttentionResults checked_results(T out, T log_sums, const ops::DotProductAttention& inputs) {
  const Dims& shape = inputs.query.shape;
  const std::array sizes = {shape[0], shape[1], shape[2], inputs.value.size(3)};
  TORCH_CHECK(out.sizes() == IntArrayRef(sizes) && to_dtype(out.scalar_type()) == inputs.query.dtype &&
                  (!log_sums.defined() ||
                   (log_sums.sizes() == out.sizes().slice(0, 3) && log_sums.dtype() == at::kFloat)),
              "attention's results, or their gradients, do not fit its inputs");
  return {out, log_sums};
}

// Dense, with adjacent features, and its other axes in the order of the model's.
Tensor heads_like(T model, int64_t features) {
  std::array<int64_t, 4> order = {0, 1, 2, 3};
  std::stable_sort(order.begin(), order.end() - 1,
                   [&](int64_t a, int64_t b) { return model.stride(a) > model.stride(b); });
  return at::empty_permuted({model.size(0), model.size(1), model.size(2), features}, order, model.options());
}

ops::BlockList checked_list(T counts, T indices, int64_t rows) {
  TORCH_CHECK(is_index(counts) && is_index(indices) && indices.dim() == 4 && counts.numel() > 0 &&
                  counts.sizes() == indices.sizes().slice(0, 3) && counts.size(2) >= rows,
              "a BlockMask needs integer counts of (batch, head, at least ", rows,
              " blocks of queries), and indices with one more axis, but has ", counts.sizes(), " and ",
              indices.sizes());
  return {counts, indices};
}

using Numbers = at::ArrayRef<Scalar>;

// `lists` has the counts and indices of a BlockMask's partial blocks and of its full ones, as far as there
// are any.
ops::FlexAttention flex_inputs(T query, T key, T value, double scale, std::string_view program,
                               Numbers numbers, at::TensorList tables, at::TensorList lists,
                               IntArrayRef block) {
  ops::FlexAttention inputs = {checked_inputs(query, key, value, scale), {program}};
  for (S number : numbers)
    inputs.program.numbers.push_back(number.isFloatingPoint() ? ops::Number(number.toDouble())
                                                              : ops::Number(number.toLong()));
  for (T table : tables)
    inputs.program.tables.push_back(raw_array(table, to_array(table, false).dtype, false));
  if (lists.empty()) return inputs;
  TORCH_CHECK(lists.size() % 2 == 0 && block.size() == 2 && std::ranges::min(block) > 0 &&
                  std::ranges::max(block) <= 1 << 30,
              "a BlockMask's blocks must have from 1 to 2^30 queries and keys");
  const int64_t rows = ceil_div(query.size(2), block[0]);
  inputs.blocks = {checked_list(lists[0], lists[1], rows),
                   lists.size() > 2 ? checked_list(lists[2], lists[3], rows) : ops::BlockList(), block[0],
                   block[1]};
  return inputs;
}

using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

FourTensors flex_forward(T query, T key, T value, double scale, std::string_view program, Numbers numbers,
                         at::TensorList tables, at::TensorList lists, IntArrayRef block, bool wants_maxima) {
  return or_not_implemented("anygpu::flex_attention", [&] {
    const ops::FlexAttention inputs =
        flex_inputs(query, key, value, scale, program, numbers, tables, lists, block);
    const auto for_each_query = [&] {
      return empty(query.sizes().slice(0, 3), query.options().dtype(at::kFloat));
    };
    const Tensor out = heads_like(query, value.size(3)), log_sums = for_each_query(),
                 log2_sums = for_each_query(), maxima = for_each_query();
    ops::flex_attention({Output(out), Output(log_sums)}, log2_sums, wants_maxima ? Output(maxima) : Output(),
                        inputs);
    return FourTensors(out, log2_sums, maxima, log_sums);
  });
}

// The gradients of the query, the key and the value, and then of the tables numbered in `learned`.
std::vector<Tensor> flex_backward(T query, T key, T value, double scale, std::string_view program,
                                  Numbers numbers, at::TensorList tables, at::TensorList lists,
                                  IntArrayRef block, IntArrayRef learned, T out, T log_sums, T grad,
                                  Optional of_log2_sums) {
  return or_not_implemented("anygpu::flex_attention_backward", [&] {
    const ops::FlexAttention inputs =
        flex_inputs(query, key, value, scale, program, numbers, tables, lists, block);
    std::vector<Tensor> all;
    for (T input : {query, key, value}) all.push_back(heads_like(input, input.size(3)));
    std::vector<Output> of_tables(tables.size());
    for (const int64_t table : learned)
      of_tables.at(table) = all.emplace_back(empty(tables.at(table).sizes(), tables.at(table).options()));
    ops::flex_attention_backward({all[0], all[1], all[2]}, of_tables,
                                 checked_results(grad, given(of_log2_sums), inputs),
                                 checked_results(out, log_sums, inputs), inputs);
    return all;
  });
}

// From (token, head, feature).
Tensor as_one_batch(T tokens) {
  TORCH_CHECK(tokens.dim() == 3, "sequences that lie end to end must be (token, head, feature), not ",
              tokens.sizes());
  return tokens.transpose(0, 1).unsqueeze(0);
}

// Keeps the tensors that its inputs borrow.
struct VarlenProblem {
  VarlenProblem(T query, T key, T value, T query_offsets, T key_offsets, T key_counts, IntArrayRef window,
                bool aligns_ends, double scale, double dropout) {
    TORCH_CHECK(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1, but got ",
                dropout);
    const int64_t sequences = query_offsets.numel() - 1;
    TORCH_CHECK(sequences > 0 && window.size() == 2,
                "attention needs at least one sequence, and a window of two sides");
    const auto integers = [&](T vector, int64_t count) -> Array {
      TORCH_CHECK(is_index(vector) && vector.dim() == 1 && vector.numel() == count, "for ", sequences,
                  " sequences, expected a vector of ", count, " integers, but got ", vector.dtype(),
                  vector.sizes());
      return held.emplace_back(vector.to(query.device()).contiguous());
    };
    inputs = {checked_inputs(as_one_batch(query), as_one_batch(key), as_one_batch(value), scale),
              integers(query_offsets, sequences + 1),
              integers(key_offsets, sequences + 1),
              key_counts.defined() ? integers(key_counts, sequences) : Array(),
              window[0],
              window[1],
              aligns_ends};
    inputs.dropout = static_cast<float>(dropout);
  }

  void draw_from(T query, T seed, T offset) {
    if (inputs.dropout > 0) held.push_back(seed_dropout(inputs, query.device(), seed, offset));
  }

  std::vector<Tensor> held;
  ops::VarlenAttention inputs = {};
};

FourTensors varlen_forward(T query, T key, T value, T query_offsets, T key_offsets, Optional key_counts,
                           IntArrayRef window, bool aligns_ends, double scale, double dropout) {
  return or_not_implemented("anygpu::varlen_attention", [&] {
    const Tensor out = empty({query.size(0), query.size(1), value.size(2)}, query.options()),
                 log_sums = empty({query.size(1), query.size(0)}, query.options().dtype(at::kFloat));
    const auto [seed, offset] = draw(query, dropout > 0);
    if (query.size(0) == 0 || key.size(0) == 0)
      return FourTensors(out.zero_(), log_sums.fill_(INFINITY), seed, offset);
    VarlenProblem problem(query, key, value, query_offsets, key_offsets, given(key_counts), window,
                          aligns_ends, scale, dropout);
    problem.draw_from(query, seed, offset);
    ops::varlen_attention({Output(as_one_batch(out)), Output(log_sums.unsqueeze(0))}, problem.inputs);
    return FourTensors(out, log_sums, seed, offset);
  });
}

std::vector<Tensor> varlen_backward(T query, T key, T value, T query_offsets, T key_offsets,
                                    Optional key_counts, IntArrayRef window, bool aligns_ends, double scale,
                                    double dropout, T out, T log_sums, T seed, T offset, T grad) {
  return or_not_implemented("anygpu::varlen_attention_backward", [&] {
    std::vector<Tensor> all;
    for (T input : {query, key, value}) all.push_back(empty(input.sizes(), input.options()));
    if (query.size(0) == 0 || key.size(0) == 0)
      return std::vector{all[0].zero_(), all[1].zero_(), all[2].zero_()};
    VarlenProblem problem(query, key, value, query_offsets, key_offsets, given(key_counts), window,
                          aligns_ends, scale, dropout);
    problem.draw_from(query, seed, offset);
    ops::varlen_attention_backward({as_one_batch(all[0]), as_one_batch(all[1]), as_one_batch(all[2])},
                                   checked_results(as_one_batch(grad), {}, problem.inputs).out,
                                   checked_results(as_one_batch(out), log_sums.unsqueeze(0), problem.inputs),
                                   problem.inputs);
    return all;
  });
}

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  const auto define = [&](const std::string& name, const std::string& signature, auto kernel) {
    library.def((name + signature).c_str());
    library.impl(name.c_str(), c10::DispatchKey::PrivateUse1, kernel);
  };
  library.def("can_attend", [](int64_t device, int64_t features) {
    return can_attend(vulkan::open(resolve(device)).target(), features);
  });
  const std::string flex =
      "(Tensor query, Tensor key, Tensor value, float scale, str program, Scalar[] numbers, Tensor[] tables, "
      "Tensor[] lists, int[] block, ";
  define("flex_attention", flex + "bool wants_maxima) -> (Tensor, Tensor, Tensor, Tensor)", &flex_forward);
  define("flex_attention_backward",
         flex + "int[] learned, Tensor out, Tensor log_sums, Tensor grad, Tensor? of_log2_sums) -> Tensor[]",
         &flex_backward);
  const std::string varlen =
      "(Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor? "
      "key_counts, "
      "int[] window, bool aligns_ends, float scale, float dropout";
  define("varlen_attention", varlen + ") -> (Tensor, Tensor, Tensor, Tensor)", &varlen_forward);
  define("varlen_attention_backward",
         varlen + ", Tensor out, Tensor log_sums, Tensor seed, Tensor offset, Tensor grad) -> Tensor[]",
         &varlen_backward);
}

ANYGPU_OPERATORS {
  implement_stub(native::_fused_sdp_choice_stub, choose_backend);
  implement("_fused_sdp_choice", choose_backend);
  implement("_scaled_dot_product_fused_attention_overrideable", forward);
  implement("_scaled_dot_product_fused_attention_overrideable_backward", backward);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_scaled_dot_product_fused_attention_overrideable_backward", differentiable_backward);
}

}  // namespace
}  // namespace anygpu::backend::attention
