#include <ATen/native/nested/NestedTensorUtils.h>

#include "torch/registry.h"

// The fast paths that nn.MultiheadAttention, nn.TransformerEncoderLayer and nn.TransformerEncoder take when
// they are not training. The last packs a padded batch into a strided nested tensor, and so leaves zeros as
// padding.
namespace anygpu::backend::transformer {
namespace {

using Pair = std::tuple<Tensor, Tensor>;
constexpr int64_t kAttentionMask = 0, kPaddingMask = 1;

// Which keys each query may not see, over (batch, head, query, key). Any number but zero hides a key.
Tensor hidden_keys(T mask, std::optional<int64_t> mask_type, T query) {
  const int64_t batch = query.size(0), length = query.size(1);
  if (mask.dim() != 2) return mask.to(at::kBool);
  const bool is_padding = mask_type.value_or(kAttentionMask) == kPaddingMask;
  TORCH_CHECK(mask.size(0) == (is_padding ? batch : length) && mask.size(1) == length, "a mask of shape ",
              mask.sizes(), " does not suit ", batch, " sequences of length ", length);
  return (is_padding ? mask.unsqueeze(1).unsqueeze(1) : mask).to(at::kBool);
}

Pair multi_head(T query, T key, T value, int64_t width, int64_t heads, T in_weight, T in_bias, T out_weight,
                T out_bias, Optional mask, bool need_weights, bool average_weights,
                std::optional<int64_t> mask_type) {
  TORCH_CHECK(query.dim() == 3 && query.sizes() == key.sizes() && key.sizes() == value.sizes(),
              "expected `query`/`key`/`value` shapes to match, and to have three dimensions");
  if (query.numel() == 0) return {at::empty_like(query), Tensor()};
  const auto project = [&](T x, int64_t part) {
    return at::linear(x, in_weight.narrow(0, part * width, width), in_bias.narrow(0, part * width, width))
        .unflatten(-1, {heads, width / heads})
        .transpose(1, 2);
  };
  const Tensor q = project(query, 0), k = project(key, 1), v = project(value, 2),
               hidden = given(mask).defined() ? hidden_keys(given(mask), mask_type, query) : Tensor();
  Tensor weights, mixed;
  if (need_weights) {
    weights = q.matmul(k.mT()).div_(std::sqrt(q.size(3)));
    weights = (hidden.defined() ? weights.masked_fill_(hidden, -INFINITY) : weights).softmax(-1);
    mixed = weights.matmul(v);
  } else if (hidden.defined()) {
    // The CPU's softmax has no answer for a query that sees nothing.
    mixed = at::scaled_dot_product_attention(q, k, v, hidden.logical_not())
                .masked_fill_(hidden.all(-1, true), NAN);
  } else {
    mixed = at::scaled_dot_product_attention(q, k, v);
  }
  return {at::linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias),
          need_weights && average_weights ? weights.mean(1) : weights};
}

// The tokens of a nested tensor, and their places in a padded batch.
class Sequences {
 public:
  explicit Sequences(T nested) : sizes_(nested._nested_tensor_size()) {
    TORCH_CHECK(nested.dim() == 3, "expected 3-D `query`, got ", nested.dim(), "-D tensor");
    const Tensor lengths = sizes_.slice(1, 0, 1),
                 present = at::arange(lengths.max().item<int64_t>()).lt(lengths);
    padding = present.logical_not().to(nested.device());
    places_ = present.flatten().nonzero().squeeze(1).to(nested.device());
  }

  Tensor pad(T nested) const {
    TORCH_CHECK(nested.is_nested() && nested._nested_tensor_size().equal(sizes_),
                "expected `query`/`key`/`value` shapes to match");
    const Tensor tokens = native::get_buffer(nested.contiguous()).view({-1, nested.size(2)});
    return tokens.new_zeros({padding.numel(), tokens.size(1)})
        .index_copy_(0, places_, tokens)
        .unflatten(0, padding.sizes());
  }
  Tensor pack(T padded) const {
    return native::wrap_buffer(padded.flatten(0, 1).index_select(0, places_).flatten(), sizes_);
  }

  Tensor padding;

 private:
  Tensor sizes_, places_;
};

Pair nested_multi_head(T query, T key, T value, int64_t width, int64_t heads, T in_weight, T in_bias,
                       T out_weight, T out_bias, Optional mask, bool need_weights, bool average_weights,
                       std::optional<int64_t>) {
  TORCH_CHECK(!given(mask).defined(), "NestedTensor with mask is not supported yet");
  const Sequences sequences(query);
  const Tensor q = sequences.pad(query), k = key.is_same(query) ? q : sequences.pad(key),
               v = value.is_same(key) ? k : sequences.pad(value);
  const auto [mixed, weights] = multi_head(q, k, v, width, heads, in_weight, in_bias, out_weight, out_bias,
                                           sequences.padding, need_weights, average_weights, kPaddingMask);
  const Tensor absent = sequences.padding.unsqueeze(-1);
  return {sequences.pack(mixed), weights.defined()
                                     ? weights.masked_fill_(average_weights ? absent : absent.unsqueeze(1), 0)
                                     : weights};
}

std::tuple<Tensor, Tensor, Tensor> nested_layer_norm(T input, IntArrayRef shape, Optional weight,
                                                     Optional bias, double epsilon) {
  const int64_t rank = std::ssize(shape);
  TORCH_CHECK(rank > 0 && rank < input.dim(), "normalized_shape ", shape, " does not suit the nested tensor");
  at::DimVector rows = {-1};
  for (int64_t axis = -rank; axis < 0; ++axis) rows.push_back(input.size(axis));
  const auto [out, mean, inverse] =
      at::native_layer_norm(native::get_buffer(input.contiguous()).view(rows), shape, weight, bias, epsilon);
  return {native::wrap_buffer(out.flatten(), input._nested_tensor_size()), mean.flatten(), inverse.flatten()};
}

// A graph or an export cannot read the lengths that a nested tensor needs. There a dense batch stands in for
// it, and carries its padding mask from layer to layer.
struct PaddedBatch final : c10::TensorImpl {
  PaddedBatch(T dense, Tensor padding)
      : TensorImpl(c10::Storage(dense.storage()), c10::DispatchKey::PrivateUse1, dense.dtype()),
        padding(std::move(padding)) {
    set_sizes_and_strides(dense.sizes(), dense.strides(), dense.storage_offset());
  }

  static const PaddedBatch* of(T tensor) {
    return dynamic_cast<const PaddedBatch*>(tensor.unsafeGetTensorImpl());
  }

  Tensor padding;
};

bool can_read(T tensor) { return !queue_of(tensor).is_capturing() && !queue_of(tensor).is_recording(); }

bool is_left_aligned(T batch, T present) {
  return !can_read(batch) || native::NestedTensor_nested_tensor_from_mask_left_aligned(batch, present);
}

Tensor from_mask(T batch, T present, bool checks) {
  if (checks || can_read(batch)) return native::NestedTensor_nested_tensor_from_mask(batch, present, checks);
  return at::detail::make_tensor<PaddedBatch>(batch.clone(), present.logical_not());
}

template <class... Parameters>
Tensor encoder_layer(T batch, Parameters... parameters, Optional mask, std::optional<int64_t> mask_type) {
  const PaddedBatch* padded = PaddedBatch::of(batch);
  if (padded == nullptr)
    return native::transformer_encoder_layer_forward(batch, parameters..., mask, mask_type);
  return at::detail::make_tensor<PaddedBatch>(
      native::transformer_encoder_layer_forward(batch, parameters..., padded->padding, kPaddingMask),
      padded->padding);
}

// The encoder would not have packed a batch in which a token follows padding.
Tensor to_padded(T batch, double filler, at::OptionalIntArrayRef) {
  const PaddedBatch* padded = PaddedBatch::of(batch);
  TORCH_CHECK(
      padded != nullptr,
      "to_padded_tensor needs a nested tensor. To capture or export an nn.TransformerEncoder whose layers "
      "have hooks or a forward of their own, build it with enable_nested_tensor=False.");
  const Tensor is_aligned = padded->padding.slice(1, 0, -1).le(padded->padding.slice(1, 1)).all();
  return batch.masked_fill(padded->padding.logical_and(is_aligned).unsqueeze(-1), filler);
}

ANYGPU_OPERATORS {
  implement("_native_multi_head_attention", multi_head);
  implement("_transformer_encoder_layer_fwd",
            encoder_layer<int64_t, int64_t, T, T, T, T, bool, bool, double, T, T, T, T, T, T, T, T>);
  implement("_addmm_activation", [](T bias, T left, T right, S beta, S alpha, bool use_gelu) {
    const Tensor sum = bias.addmm(left, right, beta, alpha);
    return use_gelu ? at::gelu(sum) : sum.relu_();
  });
  implement("_nested_tensor_from_mask_left_aligned", is_left_aligned);
  implement("_nested_tensor_from_mask", from_mask);
  implement("to_padded_tensor", to_padded);

  torch::Library& nested = library_for(c10::DispatchKey::NestedTensorPrivateUse1);
  implement("_native_multi_head_attention", nested_multi_head, nested);
  implement("native_layer_norm", nested_layer_norm, nested);
}

}  // namespace
}  // namespace anygpu::backend::transformer
