
#include "ops/resampling.h"
#include "torch/registry.h"

// Deformable convolution: the image is sampled at each shifted tap, and multiplied by the weight.
namespace anygpu::backend::deform_conv {
namespace {

struct Axis {
  int64_t stride, padding, dilation;

  int64_t outputs(int64_t size, int64_t taps) const {
    expect_valid(stride > 0 && padding >= 0 && dilation > 0 && taps > 0 &&
                 size + 2 * padding > dilation * (taps - 1));
    return (size + 2 * padding - dilation * (taps - 1) - 1) / stride + 1;
  }
};

Tensor sample_pixels(T images, T grid) {
  const Tensor out = empty({images.size(0), images.size(1), grid.size(1), grid.size(2)}, images.options());
  return computed(out, ops::grid_sample, {images, grid});
}

struct Deformation {
  Deformation(T input, T weight, T offset, T mask, T bias, Axis down, Axis across, int64_t groups,
              int64_t offset_groups, bool is_masked)
      : input(input),
        weight(weight),
        offset(offset),
        mask(is_masked ? mask : Tensor()),
        down(down),
        across(across),
        groups(groups),
        offset_groups(offset_groups),
        exact(math_dtype(input.scalar_type())) {
    expect_valid(input.dim() == 4 && weight.dim() == 4 && is_in(kFloat, input.scalar_type()) && groups > 0 &&
                 offset_groups > 0 && weight.numel() > 0 && input.size(1) == weight.size(1) * groups &&
                 weight.size(0) % groups == 0 && input.size(1) % offset_groups == 0 && bias.dim() == 1 &&
                 bias.size(0) == weight.size(0) && weight.dtype() == input.dtype());
    taps = weight.size(2) * weight.size(3);
    height = down.outputs(input.size(2), weight.size(2));
    width = across.outputs(input.size(3), weight.size(3));
    const auto fits = [&](T tensor, int64_t each) {
      return tensor.dtype() == input.dtype() &&
             tensor.sizes() == IntArrayRef{input.size(0), offset_groups * taps * each, height, width};
    };
    expect_valid(fits(offset, 2) && (!is_masked || fits(mask, 1)));
  }

  // Some images at a time, since their samples are many times their size.
  void for_each_part(const std::function<void(const std::function<Tensor(T)>& part)>& visit) const {
    const int64_t step = ceil_div(1 << 25, input.size(1) * taps * height * width);
    for (int64_t first = 0; first < input.size(0); first += step)
      visit([&](T batch) { return batch.slice(0, first, first + step); });
  }

  // Each group of offsets counts as an image of its own.
  Tensor by_offset_group(T batch) const {
    return batch.unflatten(1, {offset_groups, -1}).flatten(0, 1).to(exact);
  }

  // Over (image, tap, place, x or y).
  Tensor grid(T offsets) const {
    const Tensor shifts = by_offset_group(offsets).unflatten(1, {weight.size(2), weight.size(3), 2});
    const Tensor points =
        empty({shifts.size(0), weight.size(2), weight.size(3), height, width, 2}, shifts.options());
    ops::deformed_places(points, shifts, {weight.size(2), down.stride, down.padding, down.dilation},
                         {weight.size(3), across.stride, across.padding, across.dilation});
    return points.view({-1, taps, height * width, 2});
  }

  Tensor masked(T samples, const std::function<Tensor(T)>& part) const {
    return mask.defined() ? samples.mul(by_offset_group(part(mask)).flatten(2).unsqueeze(1)) : samples;
  }

  // Over (image, group, row of the weight or its depth, place).
  Tensor by_group(T batch, int64_t rows) const {
    return batch.to(exact).reshape({-1, groups, rows, height * width});
  }
  Tensor matrices() const { return weight.to(exact).reshape({groups, weight.size(0) / groups, -1}); }

  Tensor input, weight, offset, mask;
  Axis down, across;
  int64_t groups, offset_groups, taps = 0, height = 0, width = 0;
  ScalarType exact;
};

Tensor forward(T input, T weight, T offset, T mask, T bias, int64_t stride_y, int64_t stride_x, int64_t pad_y,
               int64_t pad_x, int64_t dilation_y, int64_t dilation_x, int64_t groups, int64_t offset_groups,
               bool is_masked) {
  const Deformation conv(input, weight, offset, mask, bias, {stride_y, pad_y, dilation_y},
                         {stride_x, pad_x, dilation_x}, groups, offset_groups, is_masked);
  const Tensor matrices = conv.matrices();
  Tensor out = empty({input.size(0), weight.size(0), conv.height, conv.width}, input.options());
  conv.for_each_part([&](const auto& part) {
    const Tensor samples =
        conv.masked(sample_pixels(conv.by_offset_group(part(input)), conv.grid(part(offset))), part);
    part(out).copy_(matrices.matmul(conv.by_group(samples, matrices.size(2)))
                        .view_as(part(out))
                        .add(bias.view({-1, 1, 1})));
  });
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward(T grad, T input, T weight, T offset, T mask,
                                                            T bias, int64_t stride_y, int64_t stride_x,
                                                            int64_t pad_y, int64_t pad_x, int64_t dilation_y,
                                                            int64_t dilation_x, int64_t groups,
                                                            int64_t offset_groups, bool is_masked) {
  const Deformation conv(input, weight, offset, mask, bias, {stride_y, pad_y, dilation_y},
                         {stride_x, pad_x, dilation_x}, groups, offset_groups, is_masked);
  expect_valid(grad.sizes() == IntArrayRef{input.size(0), weight.size(0), conv.height, conv.width});
  const Tensor matrices = conv.matrices(), of_matrices = at::zeros(matrices.sizes(), matrices.options());
  const Tensor of_input = at::empty_like(input), of_offset = at::empty_like(offset),
               of_mask = at::zeros_like(mask);
  conv.for_each_part([&](const auto& part) {
    const Tensor images = conv.by_offset_group(part(input)), grid = conv.grid(part(offset));
    const Tensor samples = sample_pixels(images, grid),
                 upstream = conv.by_group(part(grad), matrices.size(1));
    of_matrices.add_(
        upstream.matmul(conv.by_group(conv.masked(samples, part), matrices.size(2)).mT()).sum(0));
    const Tensor of_samples = matrices.mT().matmul(upstream).reshape_as(samples);
    if (is_masked) part(of_mask).copy_(of_samples.mul(samples).sum(1).view_as(part(mask)));
    const Tensor of_images = empty(images.sizes(), images.options()), of_grid = at::empty_like(grid);
    ops::grid_sample_backward(of_images, of_grid, conv.masked(of_samples, part), {images, grid});
    part(of_input).copy_(of_images.view_as(part(input)));
    part(of_offset).copy_(of_grid.flip(3).mT().reshape_as(part(offset)));
  });
  return {of_input, of_matrices.view(weight.sizes()).to(weight.dtype()), of_offset, of_mask,
          grad.sum({0, 2, 3})};
}

}  // namespace

ANYGPU_OPERATORS {
  implement_vision("deform_conv2d", forward);
  implement_vision("_deform_conv2d_backward", backward);
}

}  // namespace anygpu::backend::deform_conv
