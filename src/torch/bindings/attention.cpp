#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "ops/products.h"
#include "torch/registry.h"

namespace anygpu::backend::attention {
namespace {

// torch.compile asks this too, with symbolic sizes.
bool is_fusable(T query, T key, T value, T bias, bool grouped, bool backward) {
  const auto is_plain = [&](T x) {
    return !x.is_nested() && x.dim() == 4 && x.sym_numel() > 0 && x.dtype() == query.dtype();
  };
  if (!is_plain(query) || !is_plain(key) || !is_plain(value) || !is_in(kFloat, query.scalar_type()) ||
      query.scalar_type() == at::kDouble)
    return false;
  const bool heads_match =
      grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1);
  if (key.sym_sizes() != value.sym_sizes() || query.sym_size(0) != key.sym_size(0) ||
      query.sym_size(3) != key.sym_size(3) || !heads_match)
    return false;
  const std::array scores = {query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
  if (bias.defined() && !at::is_expandable_to(bias.sym_sizes(), c10::SymIntArrayRef(scores))) return false;
  return can_attend(queue_of(query).target(), to_dtype(query.scalar_type()),
                    query.sym_size(3).guard_int(__FILE__, __LINE__), backward);
}

// What the fused kernels cannot take, PyTorch composes from products and a softmax, still on the device.
int64_t choose_backend(T query, T key, T value, Optional mask, double dropout, bool causal,
                       std::optional<double>, bool grouped) {
  const Tensor bias = given(mask);
  const auto learns = [](T x) { return at::GradMode::is_enabled() && x.defined() && x.requires_grad(); };
  const at::Context& context = at::globalContext();
  const bool allowed = context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
                       context.userEnabledMemEfficientSDP();
  // An export would repeat one call's dropout.
  const bool fused =
      allowed && !(dropout > 0 && queue_of(query).is_recording()) && !learns(bias) &&
      !(causal && bias.defined()) &&
      std::ranges::none_of(std::array{query, key, value, bias}, is_transformed) &&
      is_fusable(query, key, value, bias, grouped, learns(query) || learns(key) || learns(value));
  return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

// Heads stay interleaved if the model's are, so that merging them afterwards copies nothing.
Tensor result_like(T model) {
  return at::empty_like(model,
                        model.stride(3) == 1 ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous);
}

// Keeps the bias that its inputs borrow.
struct Problem {
  Problem(T query, T key, T value, T mask, double dropout, bool causal, std::optional<double> scale,
          bool backward) {
    TORCH_CHECK(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1, but got ",
                dropout);
    TORCH_CHECK(is_fusable(query, key, value, mask, true, backward),
                "anygpu's fused attention does not take these tensors; call scaled_dot_product_attention");
    bias = !mask.defined() || mask.dtype() == query.dtype() ? mask : mask.to(at::kFloat);
    const auto factor = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3))));
    inputs = {{factor, static_cast<float>(dropout), causal}, query, key, value, bias};
  }

  // In a graph, the seed is the generator's state on the device.
  void draw_from(T seed, T offset) {
    if (!seed.is_cpu()) inputs.generator = bits_of(seed, false).view();
    inputs.seed = seed.is_cpu() ? seed.item<int64_t>() : 0;
    inputs.offset = offset.item<int64_t>();
  }

  Tensor bias;
  ops::DotProductAttention inputs = {};
};

std::pair<Tensor, Tensor> draw(T query, bool drops) {
  const auto on_host = [](uint64_t word) { return at::scalar_tensor(static_cast<int64_t>(word), at::kLong); };
  const c10::DeviceIndex device = query.device().index();
  if (drops && queue_of(query).is_capturing()) {
    const auto [state, skipped] = next_captured_draw(default_generator(device), device);
    return {state, on_host(skipped)};
  }
  const auto [seed, offset] = drops ? next_stream({}, device) : std::pair<uint64_t, uint64_t>();
  return {on_host(seed), on_host(offset)};
}

auto forward(T query, T key, T value, Optional bias, double dropout, bool causal, bool,
             std::optional<double> scale) {
  Problem problem(query, key, value, given(bias), dropout, causal, scale, false);
  const Tensor out = result_like(query),
               log_sums = empty(query.sizes().slice(0, 3), query.options().dtype(at::kFloat));
  const auto [seed, offset] = draw(query, dropout > 0);
  problem.draw_from(seed, offset);
  ops::attention(out, log_sums, problem.inputs);
  return std::tuple(out, log_sums, Tensor(), Tensor(), c10::SymInt(query.size(2)), c10::SymInt(key.size(2)),
                    seed, offset, Tensor());
}

auto backward(T grad, T query, T key, T value, T bias, std::array<bool, 4> wanted, T out, T log_sums, T, T,
              c10::SymInt, c10::SymInt, double dropout, bool causal, T seed, T offset,
              std::optional<double> scale) {
  TORCH_CHECK(!wanted[3], "anygpu's fused attention gives no gradient for its mask");
  Problem problem(query, key, value, bias, dropout, causal, scale, true);
  if (dropout > 0) problem.draw_from(seed, offset);
  const Tensor of_query = result_like(query), of_key = result_like(key), of_value = result_like(value);
  ops::attention_backward(of_query, of_key, of_value, grad, out, log_sums, problem.inputs);
  return std::tuple(of_query, of_key, of_value, Tensor());
}

// The gradients from plain operators, for a caller that will differentiate them in turn.
auto differentiable_backward(T grad, T query, T key, T value, T bias, std::array<bool, 4> wanted, T out,
                             T log_sums, T query_starts, T key_starts, c10::SymInt queries, c10::SymInt keys,
                             double dropout, bool causal, T seed, T offset, std::optional<double> scale) {
  if (!is_transformed(grad) && !at::GradMode::is_enabled()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return at::_scaled_dot_product_fused_attention_overrideable_backward_symint(
        grad, query, key, value, bias, wanted, out, log_sums, query_starts, key_starts, std::move(queries),
        std::move(keys), dropout, causal, seed, offset, scale);
  }
  const NoAutocast no_autocast;
  const int64_t sharing = query.size(1) / key.size(1);
  const double factor = scale.value_or(1 / std::sqrt(query.size(3)));
  const Tensor g = grad.to(at::kFloat), q = query.to(at::kFloat).mul(factor),
               k = key.to(at::kFloat).repeat_interleave(sharing, 1),
               v = value.to(at::kFloat).repeat_interleave(sharing, 1);
  Tensor scores = q.matmul(k.mT()), kept = at::ones({}, q.options());
  if (bias.defined()) scores = scores.add(bias);
  if (causal)
    scores = scores.masked_fill(at::ones(scores.sizes().slice(2), q.options().dtype(at::kBool)).triu(1),
                                -INFINITY);
  if (dropout > 0) {
    Problem problem(query, key, value, bias, dropout, causal, scale, true);
    problem.draw_from(seed, offset);
    kept = empty(scores.sizes(), q.options());
    ops::attention_dropout(kept, problem.inputs);
  }
  const Tensor weights = at::_safe_softmax(scores, -1), terms = g.matmul(v.mT()).mul(kept).mul(weights),
               of_scores = terms.sub(weights.mul(terms.sum(-1, true)));
  const auto shared = [&](T x) { return x.unflatten(1, {-1, sharing}).sum(2).to(key.dtype()); };
  return std::tuple(of_scores.matmul(k).mul(factor).to(query.dtype()), shared(of_scores.mT().matmul(q)),
                    shared(weights.mul(kept).mT().matmul(g)), Tensor());
}

// The fast path that nn.MultiheadAttention and nn.TransformerEncoderLayer take when they are not training.
std::tuple<Tensor, Tensor> multi_head(T query, T key, T value, int64_t width, int64_t heads, T in_weight,
                                      T in_bias, T out_weight, T out_bias, Optional mask, bool need_weights,
                                      bool average_weights, std::optional<int64_t> mask_type) {
  const auto project = [&](T x, int64_t part) {
    return at::linear(x, in_weight.narrow(0, part * width, width), in_bias.narrow(0, part * width, width))
        .unflatten(-1, {heads, width / heads})
        .transpose(1, 2);
  };
  const Tensor q = project(query, 0), k = project(key, 1), v = project(value, 2);
  std::optional<Tensor> visible;
  if (mask && mask->defined())
    visible = (mask_type == 1 && mask->dim() == 2 ? mask->unsqueeze(1).unsqueeze(1) : *mask).logical_not();
  Tensor weights, mixed;
  if (need_weights) {
    weights = q.matmul(k.mT()).div_(std::sqrt(q.size(3)));
    weights = (visible ? weights.masked_fill_(visible->logical_not(), -INFINITY) : weights).softmax(-1);
    mixed = weights.matmul(v);
  } else {
    mixed = at::scaled_dot_product_attention(q, k, v, visible);
  }
  return {at::linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias),
          need_weights && average_weights ? weights.mean(1) : weights};
}

ANYGPU_OPERATORS {
  implement_stub(native::_fused_sdp_choice_stub, choose_backend);
  implement("_fused_sdp_choice", choose_backend);
  implement("_scaled_dot_product_fused_attention_overrideable", forward);
  implement("_scaled_dot_product_fused_attention_overrideable_backward", backward);
  implement("_native_multi_head_attention", multi_head);
  implement("_transformer_encoder_layer_fwd", native::transformer_encoder_layer_forward);
  implement("_addmm_activation", [](T bias, T left, T right, S beta, S alpha, bool use_gelu) {
    const Tensor sum = bias.addmm(left, right, beta, alpha);
    return use_gelu ? at::gelu(sum) : sum.relu_();
  });
  // This answer keeps nn.TransformerEncoder from making a strided nested tensor, which has few operators
  // here.
  implement("_nested_tensor_from_mask_left_aligned", [](T, T) { return false; });
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_scaled_dot_product_fused_attention_overrideable_backward", differentiable_backward);
}

}  // namespace
}  // namespace anygpu::backend::attention
