#include "torch/bindings/attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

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

}  // namespace anygpu::backend::attention
