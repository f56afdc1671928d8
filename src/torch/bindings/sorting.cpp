#include "ops/sorting.h"
#include <ATen/native/BucketizationUtils.h>
#include "torch/registry.h"

namespace anygpu::backend::sorting {
namespace {

using Side = std::optional<std::string_view>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

// With `dim` as the last axis.
Array rows_of(const Array& array, int64_t dim) {
  const int64_t axis = at::maybe_wrap_dim(dim, array.rank());
  return array.rank() == 0 ? array.unsqueeze(0) : array.move_axis(axis, -1);
}

void sort_into(const Output& values, const Output& indices, T self, int64_t dim, bool descending) {
  expect_dtype(kReal | kWideUnsigned, self);
  ops::sort(rows_of(values, dim), rows_of(indices, dim), rows_of(self, dim), descending);
}

// `pick(values, indices, rows, more...)` takes one element of each row.
std::tuple<Tensor, Tensor> order_statistic(Types types, T self, int64_t dim, bool keepdim, auto pick,
                                           auto... more) {
  expect_dtype(types, self);
  const Array rows = rows_of(self, dim);
  expect_valid(rows.size(-1) > 0);
  const Tensor values = empty(reduced_shape(self, axes_of(self, dim), keepdim), self.options()),
               indices = empty(values.sizes(), self.options().dtype(at::kLong));
  const Dims shape = rows.select(-1, 0).shape;
  pick(Output(values).reshape(shape), Output(indices).reshape(shape), rows, more...);
  return {values, indices};
}

template <bool skips_nan>
void add_median(const std::string& name) {
  implement_with_out(name + ".dim", [](T self, int64_t dim, bool keepdim) {
    return order_statistic(kSigned, self, dim, keepdim, ops::median, skips_nan);
  });

  implement(name, [](T self) {
    if (self.numel() == 0) return at::full({}, NAN, self.options().dtype(at::kFloat)).to(self.scalar_type());
    return std::get<0>(order_statistic(kSigned, self.flatten(), 0, false, ops::median, skips_nan));
  });
}

// Operators that find elements: in sorted rows, in sets, and among their equals.

Tensor search_sorted(T sequence, T self, bool narrow, bool right, Side side, Optional sorter) {
  const Tensor out = empty(self.sizes(), self.options().dtype(narrow ? at::kInt : at::kLong));
  native::searchsorted_pre_check(sequence, self, out, narrow, right, side, given(sorter));
  const ScalarType dtype = at::result_type(sequence, self);
  expect_dtype(kSigned, dtype);
  const Tensor rows =
      (given(sorter).defined() ? sequence.gather(-1, sorter.value()) : sequence).to(dtype).contiguous();
  return computed(out, ops::search_sorted, rows, self, side ? *side == "right" : right);
}

Tensor bucketize(T self, T boundaries, bool narrow, bool right) {
  TORCH_CHECK(boundaries.dim() == 1, "boundaries tensor must be 1 dimension, but got dim(", boundaries.dim(),
              ")");
  return search_sorted(boundaries, self, narrow, right, {}, {});
}

// The first of each run of equal slices along axis 0, each slice's run, and the runs' lengths. `order` is
// where the slices came from, if they were sorted.
Triple group_equals(T slices, T order, bool wants_inverse, bool wants_counts) {
  const int64_t length = slices.size(0);
  const Tensor starts = at::ones({length}, slices.options().dtype(at::kBool));
  if (Tensor later = starts.slice(0, 1); length > 1 && slices.dim() == 1)
    at::ne_out(later, slices.slice(0, 1), slices.slice(0, 0, -1));
  else if (length > 1)
    later.copy_(slices.slice(0, 1).ne(slices.slice(0, 0, -1)).reshape({length - 1, -1}).any(1));
  const Tensor firsts = starts.nonzero().squeeze(1);
  Tensor inverse = empty({0}, firsts.options()), counts = at::empty_like(inverse);
  if (wants_inverse) inverse = starts.cumsum(0).sub_(1);
  if (wants_inverse && order.defined()) inverse = at::empty_like(inverse).index_put_({order}, inverse);
  if (wants_counts) counts = firsts.diff(1, 0, {}, at::full({1}, length, firsts.options()));
  return {slices.index_select(0, firsts), inverse, counts};
}

// Many integers are mostly labels from a small range, and the host is about to wait anyway.
std::tuple<Tensor, Tensor> sort_labels(T labels) {
  if (!is_index(labels) || labels.numel() < 1 << 16) return labels.sort(true, 0, false);
  const auto [lowest, highest] = host_extremes(labels);
  const Tensor sorted = empty(labels.sizes(), labels.options()),
               order = empty(labels.sizes(), labels.options().dtype(at::kLong));
  ops::sort(sorted, order, labels, false, ops::Extent{lowest, static_cast<uint64_t>(highest) - lowest});
  return {sorted, order};
}

Triple unique_elements(T self, bool sorts, bool wants_inverse, bool wants_counts) {
  expect_dtype(kReal | kWideUnsigned, self);
  const auto [sorted, order] = sorts ? sort_labels(self.flatten()) : std::tuple(self.flatten(), Tensor());
  const auto [values, inverse, counts] = group_equals(sorted, order, wants_inverse, wants_counts);
  return {values, wants_inverse ? inverse.view(self.sizes()) : inverse, counts};
}

Triple unique_slices(T self, int64_t dim, bool sorts) {
  const auto zeros = std::ranges::count(self.sizes(), 0);
  expect_dtype(kReal | kWideUnsigned, self);
  expect_valid(zeros == (self.size(dim) == 0 ? 1 : 0));
  const Tensor slices = self.movedim(dim, 0).contiguous();
  const Tensor order =
      sorts && zeros == 0 ? empty({slices.size(0)}, self.options().dtype(at::kInt)) : Tensor();
  if (order.defined()) ops::copy(order, ops::order_of_rows(slices.view({slices.size(0), -1})));
  const auto [values, inverse, counts] =
      group_equals(order.defined() ? slices.index_select(0, order) : slices, order, true, true);
  return {values.movedim(0, dim), inverse, counts};
}

Tensor repeat_interleave(T repeats, std::optional<int64_t> size) {
  expect_valid(repeats.dim() == 1 && is_index(repeats));
  if (repeats.numel() == 0) return at::empty_like(repeats);
  const Tensor ends = repeats.cumsum(0);
  const auto total = ends[-1].item<int64_t>();
  expect_valid(size.value_or(total) == total && repeats.min().item<int64_t>() >= 0);
  return search_sorted(ends, at::arange(total, ends.options()), repeats.scalar_type() == at::kInt, true, {},
                       {});
}

ANYGPU_OPERATORS {
  structured<structured_sort_stable, 2>(
      [](auto& op, T self, std::optional<bool>, int64_t dim, bool descending) {
        sort_into(op.out(0), op.out(1), self, dim, descending);
      });
  structured<structured_topk, 2>([](auto& op, T self, int64_t, int64_t dim, bool largest, bool) {
    expect_valid(self.scalar_type() != at::kBool);
    sort_into(op.out(0), op.out(1), self, dim, largest);
  });
  add_median<false>("median");
  add_median<true>("nanmedian");
  implement_with_out("mode", [](T self, int64_t dim, bool keepdim) {
    return order_statistic(kReal | kWideUnsigned, self, dim, keepdim, ops::mode);
  });
  implement_with_out("kthvalue", [](T self, int64_t k, int64_t dim, bool keepdim) {
    expect_valid(k >= 1 && k <= at_least_1d(self).size(dim));
    return order_statistic(kSigned, self, dim, keepdim, ops::kth_value, k - 1);
  });

  using native::searchsorted_scalar_tensor;
  implement_with_out("searchsorted.Tensor", search_sorted);
  implement_with_out("searchsorted.Scalar",
                     [](T sequence, S self, bool narrow, bool right, Side side, Optional sorter) {
                       return search_sorted(sequence, searchsorted_scalar_tensor(self, sequence.device()),
                                            narrow, right, side, sorter);
                     });
  implement_with_out("bucketize.Tensor", bucketize);
  implement("bucketize.Scalar", [](S self, T boundaries, bool narrow, bool right) {
    return sorting::bucketize(searchsorted_scalar_tensor(self, boundaries.device()), boundaries, narrow,
                              right);
  });

  implement("repeat_interleave.Tensor", repeat_interleave);

  structured<structured_isin_Tensor_Tensor>([](auto& op, T elements, T members, bool, bool invert) {
    const ScalarType dtype = at::result_type(elements, members);
    expect_dtype(kReal | kWideUnsigned, dtype);
    ops::is_in_set(op.out(), elements, members.to(dtype).flatten(), invert);
  });
  structured<structured_isin_Tensor_Scalar>([](auto& op, T elements, S member, bool, bool invert) {
    op.out().copy_(invert ? elements.ne(member) : elements.eq(member));
  });
  structured<structured_isin_Scalar_Tensor>([](auto& op, S wanted, T members, bool, bool invert) {
    op.out().copy_(invert ? members.ne(wanted).all() : members.eq(wanted).any());
  });

  implement("_unique", [](T self, bool, bool wants_inverse) {
    const auto [values, inverse, counts] = unique_elements(self, true, wants_inverse, false);
    return std::tuple(values, inverse);
  });
  implement("_unique2", [](T self, bool, bool inverse, bool counts) {
    return unique_elements(self, true, inverse, counts);
  });
  implement("unique_dim",
            [](T self, int64_t dim, bool, bool, bool) { return unique_slices(self, dim, true); });
  implement("unique_dim_consecutive",
            [](T self, int64_t dim, bool, bool) { return unique_slices(self, dim, false); });
  implement("unique_consecutive", [](T self, bool inverse, bool counts, std::optional<int64_t> dim) {
    return !dim || (*dim == 0 && self.dim() == 1) ? unique_elements(self, false, inverse, counts)
                                                  : unique_slices(self, *dim, false);
  });
}

}  // namespace
}  // namespace anygpu::backend::sorting
