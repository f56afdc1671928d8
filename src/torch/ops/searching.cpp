#include <ATen/native/BucketizationUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/isin_meta.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/result_type.h>

#include "kernels/map.h"
#include "math/bits.h"
#include "torch/ops/reduction.h"
#include "torch/ops/sorting.h"
#include "torch/registry.h"

// Operators that find elements: in sorted rows, in sets, and among their equals.
namespace anygpu::backend {
namespace {

using namespace at::meta;
using Side = std::optional<std::string_view>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

Tensor search_sorted(const Tensor& sequence, const Tensor& self, bool narrow, bool right, Side side,
                     const std::optional<Tensor>& sorter) {
  Tensor out = empty(self.sizes(), self.options().dtype(narrow ? at::kInt : at::kLong));
  at::native::searchsorted_pre_check(sequence, self, out, narrow, right, side, given(sorter));
  const ScalarType dtype = at::result_type(sequence, self);
  expect(is_in(kSigned, dtype));
  const Tensor rows =
      (given(sorter).defined() ? sequence.gather(-1, sorter.value()) : sequence).to(dtype).contiguous();
  const auto find = [](const Argument& sorted, Value row, Value length, Value x, Value after_equals) {
    return partition_point(u32(0), length, [&](Value i) {
      const Value y = sorted.table.load(row + i);
      return !select(after_equals, math::less(x, y), math::less_equal(x, y));
    });
  };
  map_into(out, find,
           {table(rows), row_start(rows, out.dim()), Operand::word(rows.size(-1)),
            element(self, self.dim(), dtype), scalar(side ? *side == "right" : right, at::kBool)});
  return out;
}

Tensor bucketize(const Tensor& self, const Tensor& boundaries, bool narrow, bool right) {
  TORCH_CHECK(boundaries.dim() == 1, "boundaries tensor must be 1 dimension, but got dim(", boundaries.dim(),
              ")");
  return search_sorted(boundaries, self, narrow, right, {}, {});
}

void is_in_set(const Tensor& out, const Tensor& elements, const Tensor& members, bool invert) {
  const ScalarType dtype = at::result_type(elements, members);
  const Tensor sorted = sort_rows(members.to(dtype).flatten()).values;
  const auto find = [](const Argument& set, Value count, Value x, Value flip) {
    const Value place =
        partition_point(u32(0), count, [&](Value i) { return precedes(set.table.load(i), x); });
    return choose(
        place < count, [&] { return math::equal(set.table.load(place), x) ^ flip; }, [&] { return flip; });
  };
  map_into(out, find,
           {table(sorted), Operand::word(sorted.numel()), element(elements, out.dim(), dtype),
            scalar(invert, at::kBool)});
}

// The first of each run of equal slices along axis 0, each slice's run, and the runs' lengths. `order` is
// where the slices came from, if they were sorted.
Triple group_equals(const Tensor& slices, const Tensor& order, bool wants_inverse, bool wants_counts) {
  const int64_t length = slices.size(0);
  const Tensor starts = at::ones({length}, slices.options().dtype(at::kBool));
  if (length > 1)
    starts.slice(0, 1).copy_(slices.slice(0, 1).ne(slices.slice(0, 0, -1)).reshape({length - 1, -1}).any(1));
  const Tensor firsts = starts.nonzero().squeeze(1);
  Tensor inverse = empty({0}, firsts.options()), counts = at::empty_like(inverse);
  if (wants_inverse) inverse = starts.cumsum(0).sub_(1);
  if (wants_inverse && order.defined()) inverse = at::empty_like(inverse).index_put_({order}, inverse);
  if (wants_counts) counts = firsts.diff(1, 0, {}, at::full({1}, length, firsts.options()));
  return {slices.index_select(0, firsts), inverse, counts};
}

Triple unique_elements(const Tensor& self, bool sorts, bool wants_inverse, bool wants_counts) {
  expect(is_in(kReal, self.scalar_type()));
  const Sorted sorted = sorts ? sort_rows(self.flatten()) : Sorted{self.flatten(), {}};
  const auto [values, inverse, counts] =
      group_equals(sorted.values, sorted.indices, wants_inverse, wants_counts);
  return {values, wants_inverse ? inverse.view(self.sizes()) : inverse, counts};
}

Triple unique_slices(const Tensor& self, int64_t dim, bool sorts) {
  const auto zeros = std::ranges::count(self.sizes(), 0);
  expect(is_in(kReal, self.scalar_type()) && zeros == (self.size(dim) == 0 ? 1 : 0));
  const Tensor slices = self.movedim(dim, 0).contiguous();
  const Tensor order = sorts && zeros == 0 ? order_of_rows(slices.view({slices.size(0), -1})) : Tensor();
  const auto [values, inverse, counts] =
      group_equals(order.defined() ? slices.index_select(0, order) : slices, order, true, true);
  return {values.movedim(0, dim), inverse, counts};
}

Tensor repeat_interleave(const Tensor& repeats, std::optional<int64_t> size) {
  expect(repeats.dim() == 1 && is_index(repeats));
  if (repeats.numel() == 0) return at::empty_like(repeats);
  const Tensor ends = repeats.cumsum(0);
  const auto total = ends[-1].item<int64_t>();
  expect(size.value_or(total) == total && repeats.min().item<int64_t>() >= 0);
  return search_sorted(ends, at::arange(total, ends.options()), repeats.scalar_type() == at::kInt, true, {},
                       {});
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using S = const Scalar&;
  using at::native::searchsorted_scalar_tensor;
  implement("searchsorted.Tensor", search_sorted);
  implement("searchsorted.Scalar",
            [](T sequence, S self, bool narrow, bool right, Side side, const std::optional<Tensor>& sorter) {
              return search_sorted(sequence, searchsorted_scalar_tensor(self, sequence.device()), narrow,
                                   right, side, sorter);
            });
  implement("bucketize.Tensor", bucketize);
  implement("bucketize.Scalar", [](S self, T boundaries, bool narrow, bool right) {
    return bucketize(searchsorted_scalar_tensor(self, boundaries.device()), boundaries, narrow, right);
  });
  for (const std::string name : {"searchsorted.Tensor", "searchsorted.Scalar", "bucketize.Tensor"})
    implement_out(name + "_out", name);
  implement("repeat_interleave.Tensor", repeat_interleave);

  structured<structured_isin_Tensor_Tensor>("isin.Tensor_Tensor",
                                            [](auto& op, T elements, T members, bool, bool invert) {
                                              is_in_set(op.out(), elements, members, invert);
                                            });
  structured<structured_isin_Tensor_Scalar>(
      "isin.Tensor_Scalar", [](auto& op, T elements, S member, bool, bool invert) {
        op.out().copy_(invert ? elements.ne(member) : elements.eq(member));
      });
  structured<structured_isin_Scalar_Tensor>(
      "isin.Scalar_Tensor", [](auto& op, S wanted, T members, bool, bool invert) {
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

}  // namespace anygpu::backend
