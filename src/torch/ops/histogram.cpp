#include <ATen/native/Histogram.h>
#include <ATen/ops/_histogramdd_bin_edges_native.h>
#include <ATen/ops/_histogramdd_from_bin_cts_native.h>
#include <ATen/ops/_histogramdd_from_bin_tensors_native.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/histc_native.h>
#include <ATen/ops/histogram_native.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "math/arithmetic.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using Optional = const std::optional<Tensor>&;

Tensor bincount(const Tensor& self, Optional weights, int64_t least) {
  const bool weighted = given(weights).defined();
  expect(least >= 0 && self.dim() == 1 && is_in(kInteger, self.scalar_type()) &&
         (!weighted || weights.value().sizes() == self.sizes()));
  const at::TensorOptions whole = self.options().dtype(at::kLong);
  if (self.numel() == 0) return at::zeros({least}, whole);
  const auto [lowest, highest] = self.aminmax();
  const auto last = highest.item<int64_t>();
  expect(lowest.item<int64_t>() >= 0 && last < INT64_MAX);
  const Tensor amounts =
      weighted ? weights.value().to(weights.value().scalar_type() == at::kFloat ? at::kFloat : at::kDouble)
               : at::ones({}, whole).expand(self.sizes());
  return at::zeros({std::max(least, last + 1)}, amounts.options()).index_add_(0, self.to(at::kLong), amounts);
}

// histc finds a bin by arithmetic, which near an edge may pick its neighbour.
Tensor estimated_bins(const Tensor& x, const Tensor& edges) {
  const auto estimate = [](Value y, Value left, Value right, Value count, const Argument& stored) {
    const auto rounded = [&](Value z) { return round_to(static_cast<DType>(stored.option), z); };
    return rounded(math::divide(rounded(rounded(y - left) * count), rounded(right - left)));
  };
  Tensor bins = empty(x.sizes(), x.options().dtype(at::kLong));
  map_into(bins, estimate,
           {element(x), element(edges[0], 1), element(edges[-1], 1),
            scalar(edges.numel() - 1, x.scalar_type()), dtype_option(x.scalar_type())});
  return bins;
}

void fill_histogram(const Tensor& self, Optional weight, bool density, Tensor& histogram,
                    const at::TensorList& edges, bool searches) {
  const int64_t axes = self.size(-1), count = c10::multiply_integers(self.sizes().slice(0, self.dim() - 1));
  const Tensor points = self.reshape({count, axes});
  const at::TensorOptions exact = self.options().dtype(math_dtype(self.scalar_type()));
  const Tensor amounts = given(weight).defined() ? weight.value().reshape({count}).to(exact, false, true)
                                                 : at::ones({count}, exact);
  const Tensor slots = at::zeros({count}, self.options().dtype(at::kLong));
  for (int64_t axis = 0; axis < axes; ++axis) {
    const Tensor x = points.select(1, axis), &fence = edges[axis];
    const Tensor bins = searches ? at::bucketize(x, fence, false, true).sub_(1) : estimated_bins(x, fence);
    slots.mul_(fence.numel() - 1).add_(bins.clamp_(0, fence.numel() - 2));
    amounts.masked_fill_(x.ge(fence[0]).logical_and_(x.le(fence[-1])).logical_not_(), 0);
  }
  histogram.copy_(
      at::zeros({histogram.numel()}, exact).index_add_(0, slots, amounts).view(histogram.sizes()));
  if (!density) return;
  histogram.div_(histogram.sum());
  for (int64_t axis = 0; axis < axes; ++axis) histogram.movedim(axis, -1).div_(edges[axis].diff());
}

void find_outer_edges(const Tensor& points, int64_t axes, std::vector<double>& left,
                      std::vector<double>& right) {
  const auto [lowest, highest] = points.aminmax(0);
  for (int64_t axis = 0; axis < axes; ++axis) {
    left[axis] = lowest[axis].item<double>();
    right[axis] = highest[axis].item<double>();
  }
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using Range = std::optional<at::ArrayRef<double>>;
  implement("bincount", bincount);
  implement_stub(at::native::histogramdd_linear_stub, fill_histogram);
  implement_stub(at::native::histogramdd_stub,
                 [](T self, Optional weight, bool density, Tensor& histogram, const at::TensorList& edges) {
                   fill_histogram(self, weight, density, histogram, edges, true);
                 });
  implement_stub(at::native::histogram_select_outer_bin_edges_stub, find_outer_edges);
  implement("histc", at::native::histogram_histc);
  implement("histc.out", at::native::histogram_histc_out);
  implement("histogram.bins_tensor", [](T self, T bins, Optional weight, bool density) {
    return at::native::histogram(self, bins, weight, density);
  });
  implement("histogram.bin_ct", [](T self, int64_t bins, Range range, Optional weight, bool density) {
    return at::native::histogram(self, bins, range, weight, density);
  });
  implement_out("histogram.bins_tensor_out", "histogram.bins_tensor");
  implement_out("histogram.bin_ct_out", "histogram.bin_ct");
  implement("_histogramdd_bin_edges", at::native::histogramdd_bin_edges);
  implement("_histogramdd_from_bin_cts",
            [](T self, IntArrayRef bins, Range range, Optional weight, bool density) {
              return at::native::_histogramdd(self, bins, range, weight, density);
            });
  implement("_histogramdd_from_bin_tensors", [](T self, at::TensorList bins, Optional weight, bool density) {
    return at::native::_histogramdd(self, bins, weight, density);
  });
}

}  // namespace anygpu::backend
