#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "kernels/map.h"
#include "math/arithmetic.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using Optional = const std::optional<Tensor>&;

enum Mode : uint8_t { kSum, kMean, kMax };

Tensor embedding_backward(const Tensor& grad, const Tensor& indices, int64_t count, int64_t padding,
                          bool by_frequency) {
  expect(is_in(kFloating, grad.scalar_type()) && is_index(indices));
  const at::TensorOptions exact = grad.options().dtype(math_dtype(grad.scalar_type()));
  const Tensor flat = indices.reshape(-1), sums = at::zeros({count, grad.size(-1)}, exact);
  sums.index_add_(0, flat, grad.reshape({flat.numel(), grad.size(-1)}).to(exact));
  if (by_frequency)
    sums.div_(
        at::zeros({count, 1}, exact).index_add_(0, flat, at::ones({flat.numel(), 1}, exact)).clamp_min_(1));
  if (padding >= 0) sums[padding].zero_();
  return sums.to(grad.scalar_type());
}

Tensor& renormalize(Tensor& self, const Tensor& indices, double limit, double order) {
  expect(self.dim() == 2 && is_index(indices));
  const Tensor flat = indices.reshape(-1), rows = self.index({flat}), norms = rows.norm(order, 1, true);
  return self.index_put_({flat}, rows.mul(norms.add(1e-7).reciprocal_().mul_(limit).masked_fill_(
                                     norms.gt(limit).logical_not_(), 1)));
}

// One feature of one bag: its value, the number of its members, and the member that was largest.
Values fold_bag(const Argument& weight, Value column, Value row_stride, Value rows, const Argument& indices,
                Value total, Value begin, Value end, Value padding, const Argument& factors,
                const Argument& mode, const Argument& fault) {
  const Value limit = convert(total, Type::I64), sound = begin >= 0 && begin <= end && end <= limit;
  fault.fail_if(!sound);
  Variable result(constant(weight.table.type(), 0)), members(u32(0)), winner(constant(Type::I64, 0));
  loop(low(begin), select(sound, low(end), 0), 1, [&](Value i) {
    const Value index = convert(indices.table.load(i), Type::I64), in_range = index >= 0 && index < rows;
    fault.fail_if(!in_range);
    when(in_range && index != padding, [&] {
      const Value x = weight.table.load(low(index) * row_stride + column);
      const Value wins = members == 0 || math::less(result, x);
      result = mode.option == kMax
                   ? select(wins, x, result)
                   : fma(x, factors.value.is_literal() ? factors.table.load(i) : factors.value, result);
      winner = select(wins, index, winner);
      members = members + 1;
    });
  });
  const Value divisor = convert(max(members, 1), weight.table.type());
  return {mode.option == kMean ? math::divide(result, divisor) : Value(result), members, winner};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> embedding_bag(const Tensor& weight, const Tensor& indices,
                                                         const Tensor& offsets, bool, int64_t mode, bool,
                                                         Optional factors, bool has_last_offset,
                                                         int64_t padding) {
  const bool weighted = given(factors).defined();
  const int64_t bags = offsets.numel() - (has_last_offset ? 1 : 0), total = indices.numel();
  expect(weight.dim() == 2 && is_in(kFloat, weight.scalar_type()) && indices.dim() == 1 &&
         is_index(indices) && offsets.dim() == 1 && is_index(offsets) && bags >= 0 && mode >= kSum &&
         mode <= kMax &&
         (!weighted || (mode == kSum && factors.value().dtype() == weight.dtype() &&
                        factors.value().sizes() == indices.sizes())));
  const at::TensorOptions whole = weight.options().dtype(at::kLong);
  const Tensor edges =
      has_last_offset ? offsets.to(whole) : at::cat({offsets.to(whole), at::full({1}, total, whole)});
  if (bags > 0) assert_on_device(edges[0].eq(0), "embedding_bag: offsets[0] has to be 0");
  const Tensor members = indices.contiguous(), scales = weighted ? factors.value().contiguous() : Tensor();
  const Tensor out = empty({bags, weight.size(1)}, weight.options()),
               sizes = empty(out.sizes(), indices.options()), winners = at::empty_like(sizes);
  map(queue_of(weight), to_dims(out.sizes()), {output_of(out), output_of(sizes), output_of(winners)},
      {fold_bag,
       {table(weight), Operand::position({0, weight.stride(1)}), Operand::word(weight.stride(0)),
        scalar(weight.size(0), at::kLong), table(members), Operand::word(total),
        element(edges.slice(0, 0, -1).unsqueeze(1)), element(edges.slice(0, 1).unsqueeze(1)),
        scalar(padding, at::kLong), weighted ? table(scales) : math_scalar(1, weight.scalar_type()),
        Operand::option(mode),
        queue_of(weight).fault("embedding_bag: an index or an offset is out of bounds", true)}});
  const Tensor owners =
      at::bucketize(at::arange(total, whole), edges.slice(0, 1), indices.scalar_type() == at::kInt, true);
  const Tensor size = weight.size(1) > 0 ? sizes.select(1, 0).clone() : at::zeros({bags}, indices.options());
  return {out, owners, size, mode == kMax ? winners : size.clone()};
}

// The gradient of each member's bag. A member beyond the last bag has none.
Tensor spread_to_members(const Tensor& grad, const Tensor& owners) {
  return at::constant_pad_nd(grad, {0, 0, 0, 1}).index_select(0, owners).to(math_dtype(grad.scalar_type()));
}

Tensor embedding_bag_backward(const Tensor& grad, const Tensor& indices, const Tensor&, const Tensor& owners,
                              const Tensor& sizes, const Tensor& winners, int64_t count, bool by_frequency,
                              int64_t mode, bool sparse, Optional factors, int64_t padding) {
  TORCH_CHECK_NOT_IMPLEMENTED(!sparse, "anygpu has no sparse tensors: use EmbeddingBag with sparse=False");
  if (mode == kMax)
    return at::zeros({count, grad.size(1)}, grad.options())
        .scatter_add_(0, winners.to(at::kLong), grad.masked_fill(sizes.eq(0).unsqueeze(1), 0));
  const Tensor members =
      spread_to_members(mode == kMean ? grad.div(sizes.clamp_min(1).unsqueeze(1)) : grad, owners);
  if (given(factors).defined()) members.mul_(factors.value().unsqueeze(1));
  return embedding_backward(members, indices, count, padding, by_frequency).to(grad.scalar_type());
}

Tensor factors_backward(const Tensor& grad, const Tensor& weight, const Tensor& indices, const Tensor&,
                        const Tensor& owners, int64_t, int64_t padding) {
  return spread_to_members(grad, owners)
      .mul_(weight.index_select(0, indices))
      .sum(1)
      .masked_fill_(indices.eq(padding), 0)
      .to(grad.scalar_type());
}

}  // namespace

ANYGPU_OPERATORS {
  implement("embedding_dense_backward", embedding_backward);
  implement("embedding_renorm_", renormalize);
  implement("_embedding_bag", embedding_bag);
  implement("_embedding_bag_forward_only", embedding_bag);
  implement("_embedding_bag_backward", embedding_bag_backward);
  implement("_embedding_bag_per_sample_weights_backward", factors_backward);
}

}  // namespace anygpu::backend
