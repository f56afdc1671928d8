#include <ATen/div_rtn.h>
#include <ATen/native/Pool.h>
#include <ATen/native/im2col_shape_check.h>
#include "ops/lookup.h"
#include "ops/resampling.h"
#include "torch/registry.h"

namespace anygpu::backend::pooling {
namespace {

using List = IntArrayRef;

// PyTorch lets one number stand for all axes.
int64_t along(List values, size_t axis) { return values[values.size() == 1 ? 0 : axis]; }

ops::Windows windows(int64_t axes, List size, List stride, List padding, List dilation,
                     bool counts_padding = true) {
  if (stride.empty()) stride = size;
  for (const List values : {size, stride, padding, dilation})
    expect_valid(values.size() == 1 || std::ssize(values) == axes);
  ops::Windows all = {axes};
  for (int64_t axis = 0; axis < axes; ++axis)
    all.sliding.push_back({along(size, axis), along(stride, axis), along(padding, axis),
                           along(dilation, axis), counts_padding});
  return all;
}

void expect_gradient(T grad, T input, int64_t axes) {
  expect_dtype(kFloat, grad);
  expect_valid(grad.dtype() == input.dtype() && grad.dim() == input.dim() && input.dim() > axes &&
               grad.sizes().slice(0, grad.dim() - axes) == input.sizes().slice(0, input.dim() - axes));
}

void max_pool(T out, T indices, T self, const ops::Windows& windows) {
  expect_dtype(kSigned, self);
  ops::max_pool(out, indices, self, windows);
}

void max_pool_backward(T out, T grad, T indices, const ops::Windows& windows) {
  expect_gradient(grad, out, windows.axes);
  expect_valid(indices.sizes() == grad.sizes() && indices.scalar_type() == at::kLong);
  ops::max_pool_backward(out, grad, indices, windows);
}

Tensor shaped_like(T self, List trailing) {
  const auto axes = static_cast<int64_t>(trailing.size());
  expect_valid((self.dim() == axes + 1 || self.dim() == axes + 2) &&
               std::ranges::min(self.sizes().slice(1)) > 0 && std::ranges::min(trailing) >= 0);
  at::DimVector sizes(self.sizes());
  std::ranges::copy(trailing, sizes.end() - axes);
  return empty(sizes, self.options().memory_format(self.dim() == axes + 2 ? self.suggest_memory_format()
                                                                          : at::MemoryFormat::Contiguous));
}

template <int64_t axes, class Average, class AverageBackward, class Adaptive, class AdaptiveBackward>
void add_pools(const std::string& rank) {
  using Divisor = std::optional<int64_t>;
  structured<Average>(
      [](auto& op, T self, List size, List stride, List padding, bool, bool counts_padding, Divisor divisor) {
        if (self.scalar_type() != at::kLong) expect_dtype(kFloat, self);
        ops::average_pool(op.out(), self, windows(axes, size, stride, padding, 1, counts_padding), divisor,
                          false);
      });
  structured<AverageBackward>([](auto& op, T grad, T self, List size, List stride, List padding, bool,
                                 bool counts_padding, Divisor divisor) {
    expect_gradient(grad, self, axes);
    ops::average_pool(op.out(), grad, windows(axes, size, stride, padding, 1, counts_padding), divisor, true);
  });
  structured<Adaptive, 2>([](auto& op, T self, List) { max_pool(op.out(0), op.out(1), self, {axes}); });
  structured<AdaptiveBackward>(
      [](auto& op, T grad, T, T indices) { max_pool_backward(op.out(), grad, indices, {axes}); });
  implement("_adaptive_avg_pool" + rank, [](T self, List sizes) {
    expect_dtype(kFloat, self);
    expect_valid(sizes.size() == axes);
    const Tensor out = shaped_like(self, sizes);
    if (axes == 3) out.unsafeGetTensorImpl()->empty_tensor_restride(at::MemoryFormat::Contiguous);
    return computed(out, ops::average_pool, self, {axes}, {}, false);
  });
  implement("_adaptive_avg_pool" + rank + "_backward", [](T grad, T self) {
    expect_gradient(grad, self, axes);
    const Tensor out = shaped_like(self, self.sizes().slice(self.dim() - axes));
    return computed(out, ops::average_pool, grad, {axes}, {}, true);
  });
}

std::tuple<Tensor, Tensor> max_pool3d(T self, List size, List stride, List padding, List dilation,
                                      bool ceil_mode) {
  if (stride.empty()) stride = size;
  expect_valid(self.dim() == 5 || self.numel() > 0);
  for (const List values : {size, stride, padding, dilation})
    expect_valid(self.dim() >= 4 && (values.size() == 1 || values.size() == 3));
  at::DimVector sizes;
  for (size_t axis = 0; axis < 3; ++axis) {
    expect_valid(std::min({along(size, axis), along(stride, axis), along(dilation, axis)}) > 0 &&
                 2 * along(padding, axis) <= along(size, axis));
    sizes.push_back(native::pooling_output_shape(self.size(self.dim() - 3 + axis), along(size, axis),
                                                 along(padding, axis), along(stride, axis),
                                                 along(dilation, axis), ceil_mode));
    expect_valid(sizes.back() > 0);
  }
  const Tensor out = shaped_like(self, sizes), indices = at::empty_like(out, at::kLong);
  max_pool(out, indices, self, windows(3, size, stride, padding, dilation));
  return {out, indices};
}

// Pooling whose places come from data: fractional max pooling, and unpooling.

// Sends each element to its indexed place in the matching plane of `out`, which is zero elsewhere.
Tensor unpool(const char* op, T self, T indices, List plane, ops::Combine combine) {
  const auto first = self.dim() - std::ssize(plane);
  expect_valid((first == 1 || first == 2) && is_in(kFloat, self.scalar_type()) &&
               indices.scalar_type() == at::kLong && indices.sizes() == self.sizes() &&
               std::ranges::min(plane) >= 0 && std::ranges::min(self.sizes().slice(1)) > 0);
  at::DimVector sizes(self.sizes().slice(0, first));
  sizes.append(plane.begin(), plane.end());
  const Tensor out =
      empty(sizes, self.options().memory_format(self.dim() == 4 && first == 2 ? self.suggest_memory_format()
                                                                              : at::MemoryFormat::Contiguous))
          .zero_();
  Dims strides(self.dim(), 0);
  std::copy_n(out.strides().begin(), first, strides.begin());
  ops::Lookup(op, Output(out), to_dims(self.sizes()), strides)
      .by(element(indices, self.dim()), first, c10::multiply_integers(plane), out.stride(-1))
      .scatter(element(self, self.dim()), combine);
  return out;
}

void fractional_pool(T out, T indices, T self, List size, T samples) {
  const int64_t axes = std::ssize(size), rank = self.dim(), first = rank - axes;
  expect_valid(is_in(kFloat, self.scalar_type()) && samples.dtype() == self.dtype() && samples.dim() == 3 &&
               samples.size(0) >= (first == 2 ? self.size(0) : 1) &&
               samples.size(1) == self.size(first - 1) && samples.size(2) == axes);
  std::vector<Array> starts;
  for (int64_t axis = 0; axis < axes; ++axis) {
    // In two dimensions the samples list the width first.
    Array sample = Array(samples).slice(0, 0, self.size(0)).select(-1, axes == 2 ? 1 - axis : axis);
    if (first == 1) sample = sample.select(0, 0);
    while (sample.rank() < rank) sample = sample.unsqueeze(-1);
    expect_valid(size[axis] > 0 && size[axis] <= self.size(first + axis));
    starts.push_back(sample);
  }
  ops::fractional_max_pool(out, indices, self, to_dims(size), starts);
}

template <class Meta>
void add_fractional_pool(const std::string& name) {
  structured<Meta, 2>([](auto& op, T self, List size, List, T samples) {
    fractional_pool(op.out(0), op.out(1), self, size, samples);
  });
  implement(name + "_backward", [](T grad, T self, List size, List, T indices) {
    return unpool("fractional_max_pool", grad, indices, self.sizes().slice(self.dim() - size.size()),
                  ops::Combine::Add);
  });
}

// Copying sliding windows out, and adding them back.

struct Patches {
  Patches(List image, List size, List dilation, List padding, List stride) {
    for (const List values : {image, size, dilation, padding, stride}) expect_valid(values.size() == 2);
    for (size_t axis = 0; axis < 2; ++axis) {
      expect_valid(std::min({size[axis], dilation[axis], stride[axis], padding[axis] + 1}) > 0);
      expect(image[axis] + 2 * padding[axis] <= INT32_MAX, "it takes padded axes of under 2^31 elements");
      counts[axis] = div_rtn<int64_t>(image[axis] + 2 * padding[axis] - dilation[axis] * (size[axis] - 1) - 1,
                                      stride[axis]) +
                     1;
      windows.sliding.push_back({size[axis], stride[axis], padding[axis], dilation[axis]});
    }
  }

  std::array<int64_t, 2> counts = {};
  ops::Windows windows = {2};
};

Tensor image_to_columns(T self, List size, List dilation, List padding, List stride) {
  expect_dtype(kFloating | kBool, self);
  expect_valid(self.dim() >= 3);
  const Patches patches(self.sizes().slice(self.dim() - 2), size, dilation, padding, stride);
  native::im2col_shape_check(self, Tensor(), size[0], size[1], dilation[0], dilation[1], padding[0],
                             padding[1], stride[0], stride[1]);
  const auto [down, across] = patches.counts;
  at::DimVector sizes(self.sizes().slice(0, self.dim() - 2));
  sizes.append({size[0], size[1], down, across});
  return computed(empty(sizes, self.options()), ops::im2col, self, patches.windows)
      .flatten(-2)
      .flatten(-4, -2);
}

Tensor columns_to_image(T self, List image, List size, List dilation, List padding, List stride) {
  expect_dtype(kFloating | kBool, self);
  const Patches patches(image, size, dilation, padding, stride);
  native::col2im_shape_check(self, Tensor(), image[0], image[1], size[0], size[1], dilation[0], dilation[1],
                             padding[0], padding[1], stride[0], stride[1]);
  const auto [down, across] = patches.counts;
  at::DimVector sizes(self.sizes().slice(0, self.dim() - 1));
  sizes.back() /= size[0] * size[1];
  at::DimVector split(sizes);
  split.append({size[0], size[1], down, across});
  sizes.append(image.begin(), image.end());
  return computed(empty(sizes, self.options()), ops::col2im, self.view(split).movedim({-2, -1}, {-4, -3}),
                  patches.windows);
}

Tensor unfold_backward(T grad, List sizes, int64_t dim, int64_t size, int64_t step) {
  expect_valid(step > 0 && grad.dim() == std::ssize(sizes) + 1 && grad.size(-1) == size);
  Tensor out = empty(sizes, grad.options());
  const Tensor rows = at_least_1d(out).movedim(dim, -1);
  const Tensor windows =
      sizes.empty() ? grad.unsqueeze(0) : grad.movedim(at::maybe_wrap_dim(dim, out.dim()), -2);
  expect_valid(windows.size(-2) == 0 || (windows.size(-2) - 1) * step + size <= rows.size(-1));
  expect_valid(windows.sizes().slice(0, rows.dim() - 1) == rows.sizes().slice(0, rows.dim() - 1));
  ops::col2im(rows, windows, {1, {{size, std::min(step, rows.size(-1) + 1)}}});
  return out;
}

ANYGPU_OPERATORS {
  add_pools<2, structured_avg_pool2d, structured_avg_pool2d_backward, structured_adaptive_max_pool2d,
            structured_adaptive_max_pool2d_backward>("2d");
  add_pools<3, structured_avg_pool3d, structured_avg_pool3d_backward, structured_adaptive_max_pool3d,
            structured_adaptive_max_pool3d_backward>("3d");
  structured<structured_max_pool2d_with_indices, 2>(
      [](auto& op, T self, List size, List stride, List padding, List dilation, bool) {
        max_pool(op.out(0), op.out(1), self, windows(2, size, stride, padding, dilation));
      });
  structured<structured_max_pool2d_with_indices_backward>(
      [](auto& op, T grad, T, List size, List stride, List padding, List dilation, bool, T indices) {
        max_pool_backward(op.out(), grad, indices, windows(2, size, stride, padding, dilation));
      });
  implement_with_out("max_pool3d_with_indices", max_pool3d);
  implement("max_pool3d_with_indices_backward",
            [](T grad, T self, List size, List stride, List padding, List dilation, bool, T indices) {
              return computed(at::empty_like(self), max_pool_backward, grad, indices,
                              windows(3, size, stride, padding, dilation));
            });
  implement_out("_adaptive_avg_pool2d", Resized::AsResult, "adaptive_avg_pool2d.out");
  implement_out("_adaptive_avg_pool3d", Resized::AsResult, "adaptive_avg_pool3d.out");

  add_fractional_pool<structured_fractional_max_pool2d>("fractional_max_pool2d");
  add_fractional_pool<structured_fractional_max_pool3d>("fractional_max_pool3d");
  implement_with_out("max_unpool2d", [](T self, T indices, List plane) {
    expect_valid(plane.size() == 2);
    return unpool("max_unpool2d", self, indices, plane, ops::Combine::Assign);
  });
  implement_with_out("max_unpool3d", [](T self, T indices, List plane, List stride, List padding) {
    expect_valid(plane.size() == 3 && stride.size() == 3 && padding.size() == 3 &&
                 std::ranges::min(stride) > 0);
    return unpool("max_unpool3d", self, indices, plane, ops::Combine::Assign);
  });

  implement_with_out("im2col", image_to_columns);
  implement_with_out("col2im", columns_to_image);
  implement("unfold_backward", unfold_backward);
}

}  // namespace
}  // namespace anygpu::backend::pooling
