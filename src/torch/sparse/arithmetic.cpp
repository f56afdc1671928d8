#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/native/BinaryOps.h>

#include "torch/sparse/sparse.h"

// The operators that merge or match the indices of sparse tensors.
namespace anygpu::backend::sparse {
namespace {

Tensor keys_of(T coo) { return flat_keys(coo._indices(), coo.sizes()); }
Tensor scaled(T values, S factor) { return factor.toComplexDouble() == 1.0 ? values : values.mul(factor); }
bool are_alike(T a, T b) { return a.sizes() == b.sizes() && a.sparse_dim() == b.sparse_dim(); }

bool is_one_plain_matrix(T compressed) {
  return (compressed.layout() == at::kSparseCsr || compressed.layout() == at::kSparseCsc) &&
         compressed.dim() == 2 + compressed.dense_dim();
}

Tensor coalesce(T self) {
  if (self.is_coalesced()) return self;
  check_indices(self);
  if (self._nnz() < 2) return self.clone()._coalesced_(true);
  const auto [keys, order] = keys_of(self).sort(std::optional(true), 0, false);
  const Tensor starts = at::constant_pad_nd(keys.diff(), {1, 0}, 1).ne(0),
               firsts = order.masked_select(starts), values = self._values().index_select(0, order);
  at::DimVector sizes(values.sizes());
  sizes[0] = firsts.numel();
  const Tensor sums = sizes[0] == self._nnz()
                          ? values
                          : values.new_zeros(sizes).index_add_(0, starts.cumsum(0).sub_(1), values);
  return make_coo(self._indices().index_select(1, firsts), sums, self.sizes(), true);
}

// In place, the cost follows the stored elements alone.
Tensor& add_to_dense(T dense, T sparse, S alpha, ScalarType dtype, Tensor& out) {
  const Tensor coo = as_coo(sparse), terms = scaled(coo._values().to(dtype), alpha);
  if (!out.is_same(dense)) out.resize_(dense.sizes());
  Tensor sum = out.scalar_type() == dtype ? out : empty(dense.sizes(), dense.options().dtype(dtype));
  if (!sum.is_same(dense)) sum.copy_(dense);
  c10::List<std::optional<Tensor>> places;
  for (T along : coo._indices().unbind()) places.push_back(along);
  if (places.empty()) {
    sum.add_(terms.sum(0, false, dtype));
  } else if (terms.numel() > 0) {
    sum.index_put_(places, terms, true);
  }
  return sum.is_same(out) ? out : out.copy_(sum);
}

Tensor sum_of(T a, T b, S alpha, ScalarType dtype) {
  if (b._nnz() == 0) return a.to(dtype, false, true);
  const Tensor terms = scaled(b._values().to(dtype, false, a._nnz() == 0), alpha);
  if (a._nnz() == 0) return make_coo(b._indices().clone(), terms, b.sizes(), b.is_coalesced());
  const Tensor joined = make_coo(at::cat({a._indices(), b._indices()}, 1),
                                 at::cat({a._values().to(dtype), terms}), a.sizes(), false);
  // A gradient that is summed over many steps must not grow without bound.
  const bool has_outgrown = joined._nnz() > c10::multiply_integers(a.sizes().slice(0, a.sparse_dim()));
  return (a.is_coalesced() && b.is_coalesced()) || has_outgrown ? coalesce(joined) : joined;
}

Tensor& add(T self, T other, S alpha, Tensor& out) {
  const ScalarType dtype = at::promoteTypes(self.scalar_type(), other.scalar_type());
  native::alpha_check(dtype, alpha);
  expect_valid(self.sizes() == other.sizes() && self.device() == other.device() &&
               out.device() == self.device() && at::canCast(dtype, out.scalar_type()));
  if (!is_sparse(out) && !is_sparse(self)) return add_to_dense(self, other, alpha, dtype, out);
  if (!is_sparse(out) && !is_sparse(other) && !self.is_sparse())
    return add_to_dense(scaled(other.to(dtype), alpha), self, 1, dtype, out);
  expect_valid(self.layout() == other.layout() && self.layout() == out.layout() &&
               (are_alike(self, other) || self._nnz() == 0 || other._nnz() == 0));
  if (self.is_sparse()) return assign(out, sum_of(self, other, alpha, dtype));
  expect(is_one_plain_matrix(self), "the tensors have batches or blocks");
  return assign(out, in_layout_of(self, sum_of(as_coo(self), as_coo(other), alpha, dtype)));
}

Tensor& multiply(T self, T other, Tensor& out) {
  expect_valid(out.is_sparse());
  for (T factor : {self, other}) {
    if (factor.is_sparse() && self.dim() > 0 && other.dim() > 0) check_indices(factor);
  }
  // For these the CPU's kernel only calls other operators.
  if (!self.is_sparse() || !other.is_sparse() || self.dim() == 0 || other.dim() == 0)
    return at::_ops::mul_out::redispatch(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), self, other, out);
  expect(are_alike(self, other), "sparse tensors are broadcast");
  const Tensor a = self.coalesce(), b = other.coalesce();
  const Matches in_b(keys_of(b), keys_of(a));
  const Tensor both = in_b.found.nonzero().squeeze(1),
               values = a._values().index_select(0, both).mul(
                   b._values().index_select(0, in_b.places.index_select(0, both)));
  return assign(out, make_coo(a._indices().index_select(1, both), values, a.sizes(), true));
}

Tensor masked(T self, T mask) {
  expect_valid(mask.is_sparse() && self.sizes() == mask.sizes() && self.device() == mask.device());
  check_indices(mask);
  if (!is_sparse(self))
    return at::_ops::sparse_mask::redispatch(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), self, mask);
  if (self.is_same(mask)) return self;
  expect_valid(self.is_sparse() && are_alike(self, mask));
  const Tensor source = self.coalesce();
  return make_coo(mask._indices().clone(), Matches(keys_of(source), keys_of(mask)).pick(source._values()),
                  mask.sizes(), mask.is_coalesced());
}

// The gradient of a mask over a sparse tensor: `self` where the mask has elements, and zeros at its other
// places.
Tensor projected(T self, T mask, bool counts_repeats) {
  expect_valid(self.is_sparse() && mask.is_sparse() && are_alike(self, mask));
  const Tensor keys = keys_of(self), ascending = std::get<0>(keys_of(mask).sort()), values = self._values();
  at::DimVector column(values.dim(), 1);
  column[0] = self._nnz();
  const Tensor repeats =
      at::searchsorted(ascending, keys, false, true).sub_(at::searchsorted(ascending, keys)).view(column);
  const Tensor kept = counts_repeats ? values.mul(repeats.to(values.dtype())) : values;
  return make_coo(self._indices().clone(), kept.masked_fill(repeats.eq(0), 0), self.sizes(),
                  self.is_coalesced());
}

Tensor sum_backward(T grad, T self, IntArrayRef dims) {
  const Tensor input = self.coalesce(), indices = input._indices();
  const auto is_summed = at::dim_list_to_bitset(dims, input.dim());
  Tensor keys = indices.new_zeros({input._nnz()});
  bool keeps_sparse_axis = false;
  for (int64_t axis = 0; axis < input.sparse_dim(); ++axis) {
    if (is_summed[axis]) continue;
    keys = indices[axis].add(keys, input.size(axis));
    keeps_sparse_axis = true;
  }
  expect_valid(grad.is_sparse() == keeps_sparse_axis);
  const Tensor sums = keeps_sparse_axis ? grad.coalesce() : grad;
  Tensor values = keeps_sparse_axis ? Matches(keys_of(sums), keys).pick(sums._values()) : sums.unsqueeze(0);
  for (int64_t axis = input.sparse_dim(); axis < input.dim(); ++axis)
    values = is_summed[axis] ? values.unsqueeze(1 + axis - input.sparse_dim()) : values;
  return make_coo(indices.clone(), values.expand_as(input._values()).clone(at::MemoryFormat::Contiguous),
                  input.sizes(), true);
}

Tensor csr_sum(T self, IntArrayRef dims, bool keepdim, std::optional<ScalarType> dtype) {
  expect_valid(self.layout() == at::kSparseCsr && self.dim() == 2 && keepdim);
  const ScalarType result = dtype.value_or(self.scalar_type());
  const AxisSet axes = axes_of(self, dims);
  const Tensor coo = as_coo(self), indices = coo._indices().clone();
  for (const int axis : {0, 1}) {
    if (has_axis(axes, axis)) indices[axis].zero_();
  }
  const Tensor terms = coo._values().to(result).to(at::isIntegralType(result, true) ? at::kLong : result);
  return in_layout_of(self, coalesce(make_coo(indices, terms, reduced_shape(self, axes, true), false)));
}

}  // namespace

void add_arithmetic(torch::Library& coo, torch::Library& compressed) {
  implement("_coalesce", coalesce, coo);
  implement("add.out", add, coo);
  implement("add.out", add, compressed);
  implement("mul.out", multiply, coo);
  implement("sparse_mask", masked, coo);
  implement("_sparse_mask_projection", projected, coo);
  implement("_sparse_sum_backward", sum_backward, coo);
  implement("_sparse_csr_sum.dim_dtype", csr_sum, compressed);
}

}  // namespace anygpu::backend::sparse
