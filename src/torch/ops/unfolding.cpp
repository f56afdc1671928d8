#include <ATen/div_rtn.h>
#include <ATen/native/im2col_shape_check.h>

#include "torch/ops/sorting.h"
#include "torch/ops/taps.h"
#include "torch/registry.h"

// Sliding windows, laid side by side along each axis so that taps can describe them.
namespace anygpu::backend {
namespace {

using List = IntArrayRef;

struct Patches {
  Patches(List image, List size, List dilation, List padding, List stride) : size(size) {
    for (const List values : {image, size, dilation, padding, stride}) expect(values.size() == 2);
    for (size_t axis = 0; axis < 2; ++axis) {
      expect(std::min({size[axis], dilation[axis], stride[axis], padding[axis] + 1}) > 0);
      counts[axis] = div_rtn<int64_t>(image[axis] + 2 * padding[axis] - dilation[axis] * (size[axis] - 1) - 1,
                                      stride[axis]) +
                     1;
    }
    rule = [=](auto& taps, size_t axis, int64_t to, int64_t from_size, int64_t) {
      const int64_t from = to / size[axis] * stride[axis] + to % size[axis] * dilation[axis] - padding[axis];
      if (from >= 0 && from < from_size) taps.push_back({from});
    };
  }

  List size;
  std::array<int64_t, 2> counts = {};
  TapRule rule;
};

Tensor image_to_columns(const Tensor& self, List size, List dilation, List padding, List stride) {
  expect(self.dim() >= 3 && is_in(static_cast<Types>(kFloating | kBool), self.scalar_type()));
  const Patches patches(self.sizes().slice(self.dim() - 2), size, dilation, padding, stride);
  at::native::im2col_shape_check(self, Tensor(), size[0], size[1], dilation[0], dilation[1], padding[0],
                                 padding[1], stride[0], stride[1]);
  const auto [down, across] = patches.counts;
  const Tensor planes = self.flatten(0, -3),
               tiled = empty({planes.size(0), down * size[0], across * size[1]}, self.options());
  Resampling(planes, tiled, 2, patches.rule).apply(tiled, planes);
  at::DimVector sizes(self.sizes().slice(0, self.dim() - 1));
  sizes.end()[-2] *= size[0] * size[1];
  sizes.back() = down * across;
  return tiled.view({planes.size(0), down, size[0], across, size[1]})
      .permute({0, 2, 4, 1, 3})
      .contiguous()
      .view(sizes);
}

Tensor columns_to_image(const Tensor& self, List image, List size, List dilation, List padding, List stride) {
  expect(is_in(static_cast<Types>(kFloating | kBool), self.scalar_type()));
  const Patches patches(image, size, dilation, padding, stride);
  at::native::col2im_shape_check(self, Tensor(), image[0], image[1], size[0], size[1], dilation[0],
                                 dilation[1], padding[0], padding[1], stride[0], stride[1]);
  const auto [down, across] = patches.counts;
  at::DimVector sizes(self.sizes().slice(0, self.dim() - 1));
  sizes.back() /= size[0] * size[1];
  const int64_t count = c10::multiply_integers(sizes);
  sizes.append(image.begin(), image.end());
  const Tensor tiled = self.reshape({count, size[0], size[1], down, across})
                           .permute({0, 3, 1, 4, 2})
                           .reshape({count, down * size[0], across * size[1]});
  const Tensor planes = empty({count, image[0], image[1]}, self.options());
  Resampling(planes, tiled, 2, patches.rule).apply_transposed(planes, tiled);
  return planes.view(sizes);
}

Tensor unfold_backward(const Tensor& grad, List sizes, int64_t dim, int64_t size, int64_t step) {
  expect(step > 0 && grad.dim() == std::ssize(sizes) + 1 && grad.size(-1) == size);
  Tensor out = empty(sizes, grad.options());
  const Tensor rows = along_last(out, dim);
  const Tensor windows =
      sizes.empty() ? grad : grad.movedim(at::maybe_wrap_dim(dim, out.dim()), -2).flatten(-2);
  const auto rule = [=](auto& taps, size_t, int64_t to, int64_t, int64_t) {
    taps.push_back({to / size * step + to % size});
  };
  Resampling(rows, windows, 1, rule).apply_transposed(rows, windows);
  return out;
}

}  // namespace

ANYGPU_OPERATORS {
  implement("im2col", image_to_columns);
  implement("col2im", columns_to_image);
  implement_out("im2col.out", "im2col");
  implement_out("col2im.out", "col2im");
  implement("unfold_backward", unfold_backward);
}

}  // namespace anygpu::backend
