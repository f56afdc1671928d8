#include <ATen/native/SegmentReduce.h>
#include "ops/elements.h"
#include "ops/reductions.h"
#include "torch/registry.h"

namespace anygpu::backend::segments {
namespace {

// The rows [first, first + count) of a matrix with one row for each index.
using Rows = std::function<Tensor(int64_t first, int64_t count)>;
using native::ReductionType;
using Initial = const std::optional<Scalar>&;

enum Mode : uint8_t { kSum, kMean, kMax };

// Sums the rows by their indices, `step` of them at a time.
Tensor sum_by_index(T grad, T flat, int64_t count, int64_t padding, bool by_frequency, int64_t step,
                    const Rows& rows) {
  expect_valid(is_in(kFloating, grad.scalar_type()) && is_index(flat));
  const at::TensorOptions exact = grad.options().dtype(math_dtype(grad.scalar_type()));
  const Tensor sums = at::zeros({count, grad.size(-1)}, exact);
  for (int64_t first = 0; first < flat.numel(); first += step) {
    const Tensor some = flat.slice(0, first, first + step);
    sums.index_add_(0, some, rows(first, some.numel()).to(exact));
  }
  if (by_frequency) {
    const at::TensorOptions whole = grad.options().dtype(at::kInt);
    sums.div_(
        at::zeros({count, 1}, whole).index_add_(0, flat, at::ones({flat.numel(), 1}, whole)).clamp_min_(1));
  }
  if (padding >= 0) sums[padding].zero_();
  return sums.to(grad.scalar_type());
}

Tensor embedding_backward(T grad, T indices, int64_t count, int64_t padding, bool by_frequency) {
  return sum_by_index(grad, indices.reshape(-1), count, padding, by_frequency, indices.numel(),
                      [&](int64_t, int64_t all) { return grad.reshape({all, grad.size(-1)}); });
}

Tensor& renormalize(Tensor& self, T indices, double limit, double order) {
  expect_valid(self.dim() == 2 && is_index(indices));
  const Tensor flat = indices.reshape(-1), rows = self.index({flat}), norms = rows.norm(order, 1, true);
  return self.index_put_({flat}, rows.mul(norms.add(1e-7).reciprocal_().mul_(limit).masked_fill_(
                                     norms.gt(limit).logical_not_(), 1)));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> embedding_bag(T weight, T indices, T offsets, bool, int64_t mode,
                                                         bool, Optional factors, bool has_last_offset,
                                                         int64_t padding) {
  const bool weighted = given(factors).defined();
  const int64_t bags = offsets.numel() - (has_last_offset ? 1 : 0), total = indices.numel();
  expect_valid(weight.dim() == 2 && is_in(kFloat, weight.scalar_type()) && indices.dim() == 1 &&
               is_index(indices) && offsets.dim() == 1 && is_index(offsets) && bags >= 0 && mode >= kSum &&
               mode <= kMax &&
               (!weighted || (mode == kSum && factors.value().dtype() == weight.dtype() &&
                              factors.value().sizes() == indices.sizes())));
  const at::TensorOptions whole = weight.options().dtype(at::kLong);
  const Tensor edges =
      has_last_offset ? offsets.to(whole) : at::cat({offsets.to(whole), at::full({1}, total, whole)});
  if (bags > 0) ops::assert_true(edges[0].eq(0), "embedding_bag: offsets[0] has to be 0");
  const Tensor members = indices.contiguous(), scales = weighted ? factors.value().contiguous() : Tensor();
  const Tensor out = empty({bags, weight.size(1)}, weight.options()),
               sizes = empty({bags}, indices.options()),
               winners = mode == kMax ? empty(out.sizes(), indices.options()) : Tensor();
  ops::embedding_bag(out, sizes, winners,
                     {static_cast<ops::Pooling>(mode), weight, members, scales, edges, padding});
  const Tensor owners =
      at::bucketize(at::arange(total, whole), edges.slice(0, 1), indices.scalar_type() == at::kInt, true);
  return {out, owners, sizes, mode == kMax ? winners : sizes.clone()};
}

// The gradient of each member's bag. A member beyond the last bag has none.
Rows spread_to_members(T grad, T owners) {
  return [padded = at::constant_pad_nd(grad, {0, 0, 0, 1}), owners](int64_t first, int64_t count) {
    return padded.index_select(0, owners.narrow(0, first, count)).to(math_dtype(padded.scalar_type()));
  };
}

// Enough members to fill a GPU. The rows of all of them could be far larger than any argument.
int64_t members_at_once(T grad) { return ceil_div(1 << 24, std::max<int64_t>(grad.size(1), 1)); }

Tensor embedding_bag_backward(T grad, T indices, T offsets, T owners, T sizes, T winners, int64_t count,
                              bool by_frequency, int64_t mode, bool sparse, Optional factors,
                              int64_t padding) {
  if (sparse)
    return at::_embedding_bag_sparse_backward(grad, indices, offsets, owners, sizes, count, by_frequency,
                                              mode, factors, padding);
  if (mode == kMax)
    return at::zeros({count, grad.size(1)}, grad.options())
        .scatter_add_(0, winners.to(at::kLong), grad.masked_fill(sizes.eq(0).unsqueeze(1), 0));
  const Rows members =
      spread_to_members(mode == kMean ? grad.div(sizes.clamp_min(1).unsqueeze(1)) : grad, owners);
  const auto weighted = [&](int64_t first, int64_t some) {
    return members(first, some).mul_(factors.value().narrow(0, first, some).unsqueeze(1));
  };
  return sum_by_index(grad, indices.reshape(-1), count, padding, by_frequency, members_at_once(grad),
                      given(factors).defined() ? weighted : members);
}

Tensor factors_backward(T grad, T weight, T indices, T, T owners, int64_t, int64_t padding) {
  const Rows members = spread_to_members(grad, owners);
  Tensor out = empty(indices.sizes(), grad.options());
  for (int64_t first = 0, step = members_at_once(grad); first < indices.numel(); first += step) {
    const Tensor some = indices.slice(0, first, first + step);
    out.slice(0, first, first + step)
        .copy_(members(first, some.numel()).mul_(weight.index_select(0, some)).sum(1));
  }
  return out.masked_fill_(indices.eq(padding), 0);
}

// torch.segment_reduce

at::DimVector result_sizes(T data, T offsets, int64_t axis) {
  expect_valid(is_in(kFloat, data.scalar_type()) && offsets.dim() == axis + 1 && offsets.size(axis) > 0 &&
               offsets.sizes().slice(0, axis) == data.sizes().slice(0, axis));
  at::DimVector sizes(data.sizes());
  sizes[axis] = offsets.size(axis) - 1;
  return sizes;
}

ops::Segments segments(ReductionType type, T data, T offsets, int64_t axis, Initial initial) {
  using enum ops::Pooling;
  constexpr std::array kPoolings = {Max, Mean, Min, Sum, Product};  // in ReductionType's order
  return {kPoolings.at(static_cast<size_t>(type)), data, offsets, axis,
          initial ? std::optional(scalar(*initial, data.scalar_type())) : std::nullopt};
}

Tensor reduce_segments(ReductionType type, T data, T offsets, int64_t axis, Initial initial) {
  const Tensor out = empty(result_sizes(data, offsets, axis), data.options());
  return computed(out, ops::reduce_segments, segments(type, data, offsets, axis, initial));
}

// PyTorch passes contiguous tensors.
Tensor reduce_segments_backward(T grad, T result, T data, ReductionType type, T offsets, int64_t axis,
                                Initial initial) {
  const at::DimVector sizes = result_sizes(data, offsets, axis);
  expect_valid(grad.sizes() == sizes && result.sizes() == sizes && grad.is_contiguous() &&
               result.is_contiguous());
  return computed(at::empty_like(data), ops::reduce_segments_backward, grad, result,
                  segments(type, data, offsets, axis, initial));
}

Tensor offsets_from(T lengths) { return at::constant_pad_nd(lengths.cumsum(-1), {1, 0}); }

ANYGPU_OPERATORS {
  implement("embedding_dense_backward", embedding_backward);
  implement("embedding_renorm_", renormalize);
  implement("_embedding_bag", embedding_bag);
  implement("_embedding_bag_forward_only", embedding_bag);
  implement("_embedding_bag_backward", embedding_bag_backward);
  implement("_embedding_bag_per_sample_weights_backward", factors_backward);

  implement_stub(native::_segment_reduce_offsets_stub, reduce_segments);
  implement_stub(native::_segment_reduce_offsets_backward_stub, reduce_segments_backward);
  implement_stub(native::_segment_reduce_lengths_stub,
                 [](ReductionType type, T data, T lengths, int64_t axis, Initial initial) {
                   return reduce_segments(type, data, offsets_from(lengths), axis, initial);
                 });
  implement_stub(native::_segment_reduce_lengths_backward_stub,
                 [](T grad, T result, T data, ReductionType type, T lengths, int64_t axis, Initial initial) {
                   return reduce_segments_backward(grad, result, data, type, offsets_from(lengths), axis,
                                                   initial);
                 });
  implement("segment_reduce", native::segment_reduce_kernel);
  implement("_segment_reduce_backward", native::_segment_reduce_backward_kernel);
}

}  // namespace
}  // namespace anygpu::backend::segments
