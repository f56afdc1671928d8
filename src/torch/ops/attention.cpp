#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/grad_mode.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_transformer_encoder_layer_fwd_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "kernels/attention.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using Optional = const std::optional<Tensor>&;

// torch.compile asks this too, with symbolic sizes.
bool is_fusable(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias, bool grouped,
                bool backward) {
  const auto is_plain = [&](const Tensor& tensor) {
    return !tensor.is_nested() && tensor.dim() == 4 && tensor.sym_numel() > 0 &&
           tensor.dtype() == query.dtype();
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

// What the fused kernels cannot take, PyTorch composes from matrix products and a softmax, still on the
// device.
int64_t choose_backend(const Tensor& query, const Tensor& key, const Tensor& value, Optional mask, double,
                       bool causal, std::optional<double>, bool grouped) {
  const Tensor bias = given(mask);
  const auto learns = [](const Tensor& tensor) {
    return at::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad();
  };
  const at::Context& context = at::globalContext();
  const bool allowed = context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
                       context.userEnabledMemEfficientSDP();
  const bool fused =
      allowed && !learns(bias) && !(causal && bias.defined()) &&
      is_fusable(query, key, value, bias, grouped, learns(query) || learns(key) || learns(value));
  return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

// The kernels move rows in vectors of 16 bytes.
Tensor aligned(const Tensor& tensor) {
  const View view = view_of(tensor);
  const int64_t lanes = 16 / tensor.element_size();
  const bool fits = view.strides[3] == 1 &&
                    (view.offset | view.strides[0] | view.strides[1] | view.strides[2]) % lanes == 0;
  return fits ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// Heads stay interleaved if the model's are, so that merging them afterwards copies nothing.
Tensor result_like(const Tensor& model) {
  return at::empty_like(model,
                        model.stride(3) == 1 ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous);
}

// Keeps the tensors that an Attention's views stand for.
struct Problem {
  Problem(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias, double dropout,
          bool causal, std::optional<double> scale, bool backward) {
    TORCH_CHECK(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1, but got ",
                dropout);
    TORCH_CHECK(is_fusable(query, key, value, bias, true, backward),
                "anygpu's fused attention does not take these tensors; call scaled_dot_product_attention");
    inputs = {
        aligned(query), aligned(key), aligned(value),
        bias.defined() ? bias.to(bias.dtype() == query.dtype() ? bias.scalar_type() : at::kFloat) : bias};
    attention = {.batches = query.size(0),
                 .heads = query.size(1),
                 .key_heads = key.size(1),
                 .queries = query.size(2),
                 .keys = key.size(2),
                 .features = query.size(3),
                 .query = view_of(inputs[0]),
                 .key = view_of(inputs[1]),
                 .value = view_of(inputs[2]),
                 .scale = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3)))),
                 .causal = causal,
                 .dropout = static_cast<float>(dropout)};
    if (bias.defined()) attention.bias = broadcast(view_of(inputs[3]), bias.sizes(), 4);
  }

  std::array<Tensor, 4> inputs;
  Attention attention = {};
};

auto forward(const Tensor& query, const Tensor& key, const Tensor& value, Optional bias, double dropout,
             bool causal, bool, std::optional<double> scale) {
  Problem problem(query, key, value, given(bias), dropout, causal, scale, false);
  Attention& attention = problem.attention;
  const Tensor out = result_like(problem.inputs[0]),
               log_sums = empty(query.sizes().slice(0, 3), query.options().dtype(at::kFloat));
  attention.output = output_of(out);
  attention.log_sums = output_of(log_sums);
  if (dropout > 0) std::tie(attention.seed, attention.offset) = next_stream({}, query.device().index());
  attend(queue_of(query), attention);
  const auto on_host = [](uint64_t word) { return at::scalar_tensor(static_cast<int64_t>(word), at::kLong); };
  return std::tuple(out, log_sums, Tensor(), Tensor(), c10::SymInt(query.size(2)), c10::SymInt(key.size(2)),
                    on_host(attention.seed), on_host(attention.offset), Tensor());
}

auto backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
              const Tensor& bias, std::array<bool, 4> wanted, const Tensor& out, const Tensor& log_sums,
              const Tensor&, const Tensor&, c10::SymInt, c10::SymInt, double dropout, bool causal,
              const Tensor& seed, const Tensor& offset, std::optional<double> scale) {
  TORCH_CHECK(!wanted[3], "anygpu's fused attention gives no gradient for its mask");
  Problem problem(query, key, value, bias, dropout, causal, scale, true);
  Attention& attention = problem.attention;
  const Tensor sums = log_sums.contiguous(), upstream = aligned(grad), row_terms = at::empty_like(sums);
  attention.log_sums = view_of(sums);
  if (dropout > 0)
    std::tie(attention.seed, attention.offset) = std::pair(seed.item<int64_t>(), offset.item<int64_t>());
  reduce_into(row_terms, out, AxisSet{1} << 3,
              {[](Value x, Value y) { return x * y; }, {element(out), element(upstream)}}, {});
  const Tensor of_query = result_like(problem.inputs[0]), of_key = result_like(problem.inputs[1]),
               of_value = result_like(problem.inputs[2]);
  attend_backward(
      queue_of(query), attention,
      {view_of(upstream), view_of(row_terms), output_of(of_query), output_of(of_key), output_of(of_value)});
  return std::tuple(of_query, of_key, of_value, Tensor());
}

// The fast path that nn.MultiheadAttention and nn.TransformerEncoderLayer take when they are not training.
std::tuple<Tensor, Tensor> multi_head(const Tensor& query, const Tensor& key, const Tensor& value,
                                      int64_t width, int64_t heads, const Tensor& in_weight,
                                      const Tensor& in_bias, const Tensor& out_weight, const Tensor& out_bias,
                                      Optional mask, bool need_weights, bool average_weights,
                                      std::optional<int64_t> mask_type) {
  const auto project = [&](const Tensor& x, int64_t part) {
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

}  // namespace

ANYGPU_OPERATORS {
  implement_stub(at::native::_fused_sdp_choice_stub, choose_backend);
  implement("_fused_sdp_choice", choose_backend);
  implement("_scaled_dot_product_fused_attention_overrideable", forward);
  implement("_scaled_dot_product_fused_attention_overrideable_backward", backward);
  implement("_native_multi_head_attention", multi_head);
  implement("_transformer_encoder_layer_fwd", at::native::transformer_encoder_layer_forward);
  implement("_addmm_activation", [](const Tensor& bias, const Tensor& left, const Tensor& right,
                                    const Scalar& beta, const Scalar& alpha, bool use_gelu) {
    const Tensor sum = bias.addmm(left, right, beta, alpha);
    return use_gelu ? at::gelu(sum) : sum.relu_();
  });
  // There are no nested tensors here, and this answer keeps nn.TransformerEncoder from making one.
  implement("_nested_tensor_from_mask_left_aligned", [](const Tensor&, const Tensor&) { return false; });
}

}  // namespace anygpu::backend
