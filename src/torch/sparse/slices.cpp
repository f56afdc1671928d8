#include "torch/sparse/sparse.h"

// The operators that work along one axis of a COO tensor: softmax and index_select.
namespace anygpu::backend::sparse {
namespace {

// The stored elements of a coalesced tensor, grouped by all their indices but one.
class Lines {
 public:
  Lines(T coo, int64_t axis) {
    const Tensor indices = coo._indices(),
                 keys = flat_keys(indices, coo.sizes())
                            .sub_(indices[axis], c10::multiply_integers(
                                                     coo.sizes().slice(0, coo.sparse_dim()).slice(axis + 1)));
    // A line is numbered by its first place in sorted order, which spares a wait for the number of lines.
    numbers_ = at::searchsorted(std::get<0>(keys.sort()), keys);
  }

  // Each element gets the result of its line.
  Tensor sum(T values) const {
    return at::zeros_like(values).index_add_(0, numbers_, values).index_select(0, numbers_);
  }
  Tensor highest(T values) const {
    at::DimVector column(values.dim(), 1);
    column[0] = numbers_.numel();
    return values.scatter_reduce(0, numbers_.view(column).expand_as(values), values, "amax", false)
        .index_select(0, numbers_);
  }

 private:
  Tensor numbers_;
};

Tensor with_values(T coo, T values) { return make_coo(coo._indices().clone(), values, coo.sizes(), true); }
int64_t axis_of_values(T coo, int64_t axis) { return axis - coo.sparse_dim() + 1; }

// An element that is not stored counts as minus infinity.
template <bool is_log>
Tensor softmax(T self, int64_t dim, bool half_to_float) {
  expect_valid(!half_to_float && self.dim() > 0);
  expect_dtype(kFloat, self);
  const int64_t axis = at::maybe_wrap_dim(dim, self.dim());
  const Tensor input = self.coalesce(), values = input._values();
  if (axis >= input.sparse_dim()) {
    const int64_t along = axis_of_values(input, axis);
    return with_values(input, is_log ? values.log_softmax(along) : values.softmax(along));
  }
  const Lines lines(input, axis);
  const Tensor exact = values.to(math_dtype(values.scalar_type())), lowered = exact.sub(lines.highest(exact)),
               terms = lowered.exp(), sums = lines.sum(terms);
  return with_values(input, (is_log ? lowered.sub(sums.log()) : terms.div(sums)).to(values.dtype()));
}

template <bool is_log>
Tensor softmax_backward(T grad, T result, int64_t dim, T) {
  expect_valid(grad.is_sparse() && result.is_sparse() && grad.sizes() == result.sizes() &&
               grad.sparse_dim() == result.sparse_dim() && grad.dtype() == result.dtype());
  expect_dtype(kFloat, result);
  const int64_t axis = at::maybe_wrap_dim(dim, result.dim());
  const Tensor out = result.coalesce(), given = grad.coalesce();
  const Matches in_grad(flat_keys(given._indices(), given.sizes()), flat_keys(out._indices(), out.sizes()));
  const ScalarType dtype = math_dtype(out.scalar_type());
  const Tensor y = out._values().to(dtype), upstream = in_grad.pick(given._values()).to(dtype),
               terms = is_log ? upstream : upstream.mul(y),
               sums = axis < out.sparse_dim() ? Lines(out, axis).sum(terms)
                                              : terms.sum(axis_of_values(out, axis), true);
  return with_values(
      out, (is_log ? upstream.sub(y.exp().mul_(sums)) : upstream.sub(sums).mul_(y)).to(out.dtype()));
}

Tensor index_select(T self, int64_t dim, T index) {
  expect_valid(self.is_sparse() && self.dim() > 0 && !is_sparse(index) && index.dim() == 1 &&
               index.scalar_type() == at::kLong && index.device() == self.device());
  const int64_t axis = at::maybe_wrap_dim(dim, self.dim()), size = self.size(axis);
  at::DimVector sizes(self.sizes());
  sizes[axis] = index.numel();
  const Tensor indices = self._indices(), values = self._values();
  if (axis >= self.sparse_dim())
    return make_coo(indices.clone(), values.index_select(axis_of_values(self, axis), index), sizes, false);
  if (self._nnz() == 0 || index.numel() == 0)
    return make_coo(indices.slice(1, 0, 0).clone(), values.slice(0, 0, 0).clone(), sizes, false);
  check_indices(self);
  const auto [lowest, highest] = host_extremes(index);
  TORCH_CHECK_INDEX(lowest >= -size && highest < size, "index_select(): index contains ",
                    lowest < -size ? lowest : highest, " that is out of range for tensor of size ",
                    self.sizes(), " at dimension ", axis);

  // Each wanted index owns a run of the stored elements, once those are sorted along the axis.
  const auto [sorted, order] = indices[axis].sort(std::optional(true), 0, false);
  const Tensor wanted = index.remainder(size), ends = at::searchsorted(sorted, wanted, false, true),
               counts = ends.sub(at::searchsorted(sorted, wanted)), owners = at::repeat_interleave(counts),
               shifts = ends.sub(counts.cumsum(0)).index_select(0, owners),
               chosen = order.index_select(0, shifts.add(at::arange(owners.numel(), owners.options()))),
               places = indices.index_select(1, chosen);
  places[axis].copy_(owners);
  return make_coo(places, values.index_select(0, chosen), sizes, false);
}

}  // namespace

void add_slices(torch::Library& coo) {
  implement("_sparse_softmax", softmax<false>, coo);
  implement("_sparse_log_softmax", softmax<true>, coo);
  implement("_sparse_softmax_backward_data", softmax_backward<false>, coo);
  implement("_sparse_log_softmax_backward_data", softmax_backward<true>, coo);
  implement("index_select", sparse::index_select, coo);
}

}  // namespace anygpu::backend::sparse
