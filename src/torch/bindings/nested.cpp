#include "ops/elements.h"
#include "torch/registry.h"

// Jagged tensors are PyTorch's own, over dense ones. They need padding, and for attention, strided nested
// tensors.
namespace anygpu::backend::nested {
namespace {

using c10::DispatchKey;

Tensor checked_offsets(at::TensorList offsets, T values, int64_t total) {
  expect_valid(offsets.size() == 1 && offsets[0].dim() == 1 && offsets[0].numel() > 0 &&
               is_index(offsets[0]));
  // As on CUDA, the offsets may be on the host.
  Tensor edges = offsets[0].to(values.device(), at::kLong).contiguous();
  const Tensor rise =
      at::constant_pad_nd(at::constant_pad_nd(edges, {1, 0}, 0), {0, 1}, total).diff().ge(0).all();
  ops::assert_true(rise, "a jagged tensor's offsets must rise, and lie within its values");
  return edges;
}

// For an integer, infinity stands for the end of its range.
Scalar clamped(double padding, ScalarType dtype) {
  if (!is_in(kInteger, dtype)) return padding;
  return AT_DISPATCH_INTEGRAL_TYPES(dtype, "padding", [&]() -> Scalar {
    using Limits = std::numeric_limits<scalar_t>;
    if (padding >= static_cast<double>(Limits::max())) return Limits::max();
    return padding <= static_cast<double>(Limits::min()) ? Scalar(Limits::min()) : Scalar(padding);
  });
}

Tensor pad(T values, at::TensorList offsets, IntArrayRef lengths, double padding) {
  expect_valid(values.dim() > 0 && lengths.size() == 1 && lengths[0] >= 0);
  const int64_t total = values.size(0);
  const Tensor edges = checked_offsets(offsets, values, total).unsqueeze(1),
               places = edges.slice(0, 0, -1).add(at::arange(lengths[0], edges.options()));
  at::DimVector one_row(values.sizes());
  one_row[0] = 1;
  const Tensor filler = values.new_full(one_row, clamped(padding, values.scalar_type()));
  return at::cat({values, filler}).index({at::where(places.lt(edges.slice(0, 1)), places, total)});
}

Tensor unpad(T padded, at::TensorList offsets, std::optional<int64_t> given_total) {
  expect_valid(padded.dim() > 1 && offsets.size() == 1 && offsets[0].numel() == padded.size(0) + 1);
  const int64_t total = given_total ? *given_total : offsets[0][-1].item<int64_t>();
  const Tensor edges = checked_offsets(offsets, padded, total), places = at::arange(total, edges.options()),
               owners = at::searchsorted(edges.slice(0, 1), places, false, true);
  return padded.index({owners, places.sub(edges.index_select(0, owners))});
}

// These kernels only call other operators.
constexpr std::string_view kPortable =
    "_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets values unbind select alias "
    "detach "
    "transpose view clone _to_copy copy empty_like ones_like fill zero is_same_size to_padded_tensor "
    "add mul matmul matmul_backward _softmax _safe_softmax _softmax_backward_data where eq isneginf all "
    "native_dropout native_dropout_backward linear relu gelu _transformer_encoder_layer_fwd";

ANYGPU_OPERATORS {
  implement("_jagged_to_padded_dense_forward", pad);
  implement("_padded_dense_to_jagged_forward", unpad);
  implement("_nested_view_from_buffer", native::_nested_view_from_buffer);
  implement("_nested_from_padded", native::nested_from_padded_generic);
  constexpr DispatchKey kOurs = DispatchKey::NestedTensorPrivateUse1, kTheirs = DispatchKey::NestedTensorCPU;
  implement_like(library_for(kOurs), kOurs, kTheirs, kPortable, borrowed<kTheirs>);
}

}  // namespace
}  // namespace anygpu::backend::nested
