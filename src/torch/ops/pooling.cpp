#include <ATen/native/AdaptivePooling.h>
#include <ATen/native/Pool.h>
#include <ATen/ops/adaptive_max_pool2d_backward_meta.h>
#include <ATen/ops/adaptive_max_pool2d_meta.h>
#include <ATen/ops/adaptive_max_pool3d_backward_meta.h>
#include <ATen/ops/adaptive_max_pool3d_meta.h>
#include <ATen/ops/avg_pool2d_backward_meta.h>
#include <ATen/ops/avg_pool2d_meta.h>
#include <ATen/ops/avg_pool3d_backward_meta.h>
#include <ATen/ops/avg_pool3d_meta.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/max_pool2d_with_indices_backward_meta.h>
#include <ATen/ops/max_pool2d_with_indices_meta.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>

#include "torch/ops/taps.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using List = IntArrayRef;

// PyTorch lets one number stand for all axes.
int64_t along(List values, size_t axis) { return values[values.size() == 1 ? 0 : axis]; }

struct Windows {
  int64_t start(size_t axis, int64_t place) const {
    return place * along(stride.empty() ? size : stride, axis) - along(padding, axis);
  }

  List size, stride, padding;
};

TapRule max_rule(const Windows& windows, List dilation) {
  return [=](auto& taps, size_t axis, int64_t to, int64_t from_size, int64_t) {
    for (int64_t i = 0, from = windows.start(axis, to); i < along(windows.size, axis);
         ++i, from += along(dilation, axis)) {
      if (from >= 0 && from < from_size) taps.push_back({from});
    }
  };
}

TapRule average_rule(const Windows& windows, bool counts_padding, std::optional<int64_t> divisor) {
  return [=](auto& taps, size_t axis, int64_t to, int64_t from_size, int64_t) {
    const int64_t start = windows.start(axis, to),
                  end = std::min(start + along(windows.size, axis), from_size + along(windows.padding, axis));
    const int64_t first = std::max<int64_t>(start, 0), last = std::min(end, from_size);
    int64_t count = counts_padding ? end - start : last - first;
    if (divisor) count = axis == 0 ? *divisor : 1;
    for (int64_t from = first; from < last; ++from) taps.push_back({from, 1.0 / static_cast<double>(count)});
  };
}

// The sum comes first, and then one truncating division.
void average_integers(const Tensor& out, const Tensor& self, size_t axes, const TapRule& rule) {
  std::vector<std::vector<int64_t>> divisors(axes);
  const auto unweighted = [&](auto& taps, size_t axis, int64_t to, int64_t from_size, int64_t to_size) {
    rule(taps, axis, to, from_size, to_size);
    divisors[axis].push_back(taps.empty() ? 1 : std::llround(1 / taps[0].weight));
    for (Tap& tap : taps) tap.weight = 1;
  };
  Resampling(self, out, axes, unweighted).apply(out, self);
  Tensor product = at::ones({}, out.options());
  for (const std::vector<int64_t>& axis : divisors)
    product = product.unsqueeze(-1).mul(at::tensor(axis, out.options()));
  out.div_(product, "trunc");
}

TapRule adaptive_rule(bool averages) {
  return [=](auto& taps, size_t, int64_t to, int64_t from_size, int64_t to_size) {
    const int64_t first = at::native::start_index(to, to_size, from_size),
                  last = at::native::end_index(to, to_size, from_size);
    for (int64_t from = first; from < last; ++from)
      taps.push_back({from, averages ? 1.0 / static_cast<double>(last - first) : 1});
  };
}

Tensor shaped_like(const Tensor& self, List trailing) {
  const auto axes = static_cast<int64_t>(trailing.size());
  expect((self.dim() == axes + 1 || self.dim() == axes + 2) && std::ranges::min(self.sizes().slice(1)) > 0 &&
         std::ranges::min(trailing) >= 0);
  at::DimVector sizes(self.sizes());
  std::ranges::copy(trailing, sizes.end() - axes);
  return empty(sizes, self.options().memory_format(self.dim() == axes + 2 ? self.suggest_memory_format()
                                                                          : at::MemoryFormat::Contiguous));
}

template <size_t axes, class Average, class AverageBackward, class Adaptive, class AdaptiveBackward>
void add_pools(const std::string& rank) {
  using T = const Tensor&;
  using Divisor = std::optional<int64_t>;
  structured<Average>(("avg_pool" + rank).c_str(), [](auto& op, T self, List size, List stride, List padding,
                                                      bool, bool counts_padding, Divisor divisor) {
    const TapRule rule = average_rule({size, stride, padding}, counts_padding, divisor);
    if (self.scalar_type() == at::kLong) return average_integers(op.out(), self, axes, rule);
    expect(is_in(kFloat, self.scalar_type()));
    Resampling(self, op.out(), axes, rule).apply(op.out(), self);
  });
  structured<AverageBackward>(("avg_pool" + rank + "_backward").c_str(),
                              [](auto& op, T grad, T self, List size, List stride, List padding, bool,
                                 bool counts_padding, Divisor divisor) {
                                expect(is_in(kFloat, self.scalar_type()));
                                Resampling(self, grad, axes,
                                           average_rule({size, stride, padding}, counts_padding, divisor))
                                    .apply_transposed(op.out(), grad);
                              });
  structured_pair<Adaptive>(("adaptive_max_pool" + rank).c_str(), [](auto& op, T self, List) {
    Resampling(self, op.out(), axes, adaptive_rule(false)).maximum(op.out(0), op.out(1), self);
  });
  structured<AdaptiveBackward>(
      ("adaptive_max_pool" + rank + "_backward").c_str(), [](auto& op, T grad, T self, T indices) {
        Resampling(self, grad, axes, adaptive_rule(false)).maximum_backward(op.out(), grad, indices);
      });
  implement("_adaptive_avg_pool" + rank, [](T self, List sizes) {
    expect(sizes.size() == axes && is_in(kFloat, self.scalar_type()));
    Tensor out = shaped_like(self, sizes);
    if (axes == 3) out.unsafeGetTensorImpl()->empty_tensor_restride(at::MemoryFormat::Contiguous);
    Resampling(self, out, axes, adaptive_rule(true)).apply(out, self);
    return out;
  });
  implement("_adaptive_avg_pool" + rank + "_backward", [](T grad, T self) {
    Tensor out = shaped_like(self, self.sizes().slice(self.dim() - axes));
    Resampling(self, grad, axes, adaptive_rule(true)).apply_transposed(out, grad);
    return out;
  });
}

std::tuple<Tensor, Tensor> max_pool3d(const Tensor& self, List size, List stride, List padding, List dilation,
                                      bool ceil_mode) {
  if (stride.empty()) stride = size;
  expect(self.dim() == 5 || self.numel() > 0);
  for (const List values : {size, stride, padding, dilation})
    expect(self.dim() >= 4 && (values.size() == 1 || values.size() == 3));
  at::DimVector sizes;
  for (size_t axis = 0; axis < 3; ++axis) {
    expect(std::min({along(size, axis), along(stride, axis), along(dilation, axis)}) > 0 &&
           2 * along(padding, axis) <= along(size, axis));
    sizes.push_back(at::native::pooling_output_shape(self.size(self.dim() - 3 + axis), along(size, axis),
                                                     along(padding, axis), along(stride, axis),
                                                     along(dilation, axis), ceil_mode));
    expect(sizes.back() > 0);
  }
  const Tensor out = shaped_like(self, sizes), indices = at::empty_like(out, at::kLong);
  Resampling(self, out, 3, max_rule({size, stride, padding}, dilation)).maximum(out, indices, self);
  return {out, indices};
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  add_pools<2, structured_avg_pool2d, structured_avg_pool2d_backward, structured_adaptive_max_pool2d,
            structured_adaptive_max_pool2d_backward>("2d");
  add_pools<3, structured_avg_pool3d, structured_avg_pool3d_backward, structured_adaptive_max_pool3d,
            structured_adaptive_max_pool3d_backward>("3d");
  structured_pair<structured_max_pool2d_with_indices>(
      "max_pool2d_with_indices",
      [](auto& op, T self, List size, List stride, List padding, List dilation, bool) {
        Resampling(self, op.out(), 2, max_rule({size, stride, padding}, dilation))
            .maximum(op.out(0), op.out(1), self);
      });
  structured<structured_max_pool2d_with_indices_backward>(
      "max_pool2d_with_indices_backward",
      [](auto& op, T grad, T self, List size, List stride, List padding, List dilation, bool, T indices) {
        Resampling(self, grad, 2, max_rule({size, stride, padding}, dilation))
            .maximum_backward(op.out(), grad, indices);
      });
  implement("max_pool3d_with_indices", max_pool3d);
  implement("max_pool3d_with_indices_backward",
            [](T grad, T self, List size, List stride, List padding, List dilation, bool, T indices) {
              Tensor out = at::empty_like(self);
              Resampling(self, grad, 3, max_rule({size, stride, padding}, dilation))
                  .maximum_backward(out, grad, indices);
              return out;
            });
  implement_out("max_pool3d_with_indices.out", "max_pool3d_with_indices");
  implement_out("adaptive_avg_pool2d.out", "_adaptive_avg_pool2d");
  implement_out("adaptive_avg_pool3d.out", "_adaptive_avg_pool3d");
}

}  // namespace anygpu::backend
