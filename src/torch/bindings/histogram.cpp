#include <ATen/native/Histogram.h>

#include "ops/sorting.h"
#include "torch/registry.h"

namespace anygpu::backend::histogram {
namespace {

Tensor bincount(T self, Optional weights, int64_t least) {
  const bool weighted = given(weights).defined();
  expect_valid(least >= 0 && self.dim() == 1 && is_in(kInteger, self.scalar_type()) &&
               (!weighted || weights.value().sizes() == self.sizes()));
  const at::TensorOptions whole = self.options().dtype(at::kLong);
  if (self.numel() == 0) return at::zeros({least}, whole);
  const auto [lowest, last] = host_extremes(self);
  expect_valid(lowest >= 0 && last < INT64_MAX);
  if (!weighted) return computed(empty({std::max(least, last + 1)}, whole), ops::count_labels, self);
  const Tensor amounts =
      weights.value().to(weights.value().scalar_type() == at::kFloat ? at::kFloat : at::kDouble);
  return at::zeros({std::max(least, last + 1)}, amounts.options()).index_add_(0, self.to(at::kLong), amounts);
}

void fill_histogram(T self, Optional weight, bool density, Tensor& histogram, const at::TensorList& edges,
                    bool searches) {
  expect_dtype(kFloat, self);
  const int64_t axes = self.size(-1), count = c10::multiply_integers(self.sizes().slice(0, self.dim() - 1));
  const Tensor points = self.reshape({count, axes});
  const at::TensorOptions exact = self.options().dtype(math_dtype(self.scalar_type()));
  const Tensor amounts = given(weight).defined() ? weight.value().reshape({count}).to(exact, false, true)
                                                 : at::ones({count}, exact);
  const Tensor slots = at::zeros({count}, self.options().dtype(at::kLong));
  for (int64_t axis = 0; axis < axes; ++axis) {
    const Tensor x = points.select(1, axis), &fence = edges[axis];
    const Tensor bins = searches ? at::bucketize(x, fence, false, true).sub_(1)
                                 : computed(at::empty_like(slots), ops::estimate_bins, x, fence);
    slots.mul_(fence.numel() - 1).add_(bins.clamp_(0, fence.numel() - 2));
    amounts.masked_fill_(x.ge(fence[0]).logical_and_(x.le(fence[-1])).logical_not_(), 0);
  }
  histogram.copy_(
      at::zeros({histogram.numel()}, exact).index_add_(0, slots, amounts).view(histogram.sizes()));
  if (!density) return;
  histogram.div_(histogram.sum());
  for (int64_t axis = 0; axis < axes; ++axis) histogram.movedim(axis, -1).div_(edges[axis].diff());
}

void find_outer_edges(T points, int64_t axes, std::vector<double>& left, std::vector<double>& right) {
  expect_dtype(kFloat, points);
  const auto [lowest, highest] = points.aminmax(0);
  for (int64_t axis = 0; axis < axes; ++axis) {
    left[axis] = lowest[axis].item<double>();
    right[axis] = highest[axis].item<double>();
  }
}

bool is_whole(S bound) {
  if (!bound.isFloatingPoint()) return bound.isIntegral(true);
  return std::abs(bound.toDouble()) < 0x1p63 && bound.toDouble() == std::trunc(bound.toDouble());
}

// Integers, which only CUDA takes, are counted in their own dtype.
Tensor histc(T self, int64_t bins, S min, S max) {
  const ScalarType dtype = self.scalar_type();
  if (!is_in(kInteger, dtype)) return native::histogram_histc(self, bins, min, max);
  if (!is_whole(min) || !is_whole(max))
    return self.to(at::kDouble).histc(bins, min, max).to(at::kLong).to(dtype);
  TORCH_CHECK(bins > 0, "torch.histc: bins must be > 0, but got ", bins);
  TORCH_CHECK(min.toLong() <= max.toLong(), "torch.histc: max must be larger than min");
  const Tensor counts = at::zeros({bins}, self.options().dtype(dtype == at::kLong ? at::kLong : at::kInt));
  if (self.numel() == 0) return counts.to(dtype);
  const auto [left, right] = min.toLong() == max.toLong() ? self.aminmax()
                                                          : std::tuple(at::scalar_tensor(min, at::kLong),
                                                                       at::scalar_tensor(max, at::kLong));
  ops::count_in_bins(counts, self, left, right);
  return counts.to(dtype);
}

Tensor& histc_out(T self, int64_t bins, S min, S max, Tensor& out) {
  if (!is_in(kInteger, self.scalar_type())) return native::histogram_histc_out(self, bins, min, max, out);
  expect_valid(out.device() == self.device());
  const Tensor counts = histogram::histc(self, bins, min, max);
  native::resize_output(out, counts.sizes());
  return out.copy_(counts);
}

ANYGPU_OPERATORS {
  using Range = std::optional<at::ArrayRef<double>>;
  implement("bincount", bincount);
  implement_stub(native::histogramdd_linear_stub, fill_histogram);
  implement_stub(native::histogramdd_stub,
                 [](T self, Optional weight, bool density, Tensor& histogram, const at::TensorList& edges) {
                   fill_histogram(self, weight, density, histogram, edges, true);
                 });
  implement_stub(native::histogram_select_outer_bin_edges_stub, find_outer_edges);
  implement("histc", histc);
  implement("histc.out", histc_out);
  implement_with_out("histogram.bins_tensor", overload<T, T, Optional, bool>(native::histogram));
  implement_with_out("histogram.bin_ct", overload<T, int64_t, Range, Optional, bool>(native::histogram));
  implement("_histogramdd_bin_edges", native::histogramdd_bin_edges);
  implement("_histogramdd_from_bin_cts",
            overload<T, IntArrayRef, Range, Optional, bool>(native::_histogramdd));
  implement("_histogramdd_from_bin_tensors",
            overload<T, at::TensorList, Optional, bool>(native::_histogramdd));
}

}  // namespace
}  // namespace anygpu::backend::histogram
