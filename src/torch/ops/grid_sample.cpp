#include <ATen/native/GridSamplerUtils.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include "kernels/map.h"
#include "math/arithmetic.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

// One kernel turns the grid into taps. The result and both gradients are then sums over those.
namespace anygpu::backend {
namespace {

using Interpolation = at::native::GridSamplerInterpolation;
using Padding = at::native::GridSamplerPadding;

// A number and its derivative by the grid's coordinate.
struct Sloped {
  Value value, slope;
};

struct Axis {
  Sloped padded(Sloped x) const {
    if (padding == Padding::Zeros) return x;
    if (padding == Padding::Reflection) {
      const Value start = select(aligned, like(size, 0), -0.5), span = select(aligned, size - 1, size);
      const Value rest = math::fmod(math::abs(x.value - start), 2 * span), back = rest >= span;
      x = {select(span == 0, 0, select(back, 2 * span - rest, rest) + start),
           math::negate_if(back ^ (x.value < start), x.slope)};
    }
    const Value low = !math::less(0, x.value), high = math::less_equal(size - 1, x.value);
    return {select(low, 0, select(high, size - 1, x.value)), select(low || high, 0, x.slope)};
  }

  // The place of tap number `k`, and its weight.
  std::pair<Value, Sloped> tap(Value coordinate, Value k) const {
    const Value scale = 0.5 * select(aligned, size - 1, size), shift = convert(k, size.type());
    Sloped x = {(coordinate + 1) * scale - select(aligned, like(size, 0), 0.5), scale};
    if (interpolation != Interpolation::Bicubic) x = padded(x);
    if (interpolation == Interpolation::Nearest)
      return {math::round(x.value), {like(size, 1), like(size, 0)}};
    const Value whole = math::floor(x.value), t = x.value - whole;
    if (interpolation == Interpolation::Bilinear)
      return {whole + shift, {select(k == 0, 1 - t, t), math::negate_if(k == 0, x.slope)}};
    // Keys's cubic.
    constexpr double kA = -0.75;
    const Value d = math::abs(t + (1 - shift)), inner = k == 1 || k == 2;
    const Value weight =
        select(inner, ((kA + 2) * d - (kA + 3)) * d * d + 1, ((kA * d - 5 * kA) * d + 8 * kA) * d - 4 * kA);
    const Value slope =
        select(inner, (3 * (kA + 2) * d - 2 * (kA + 3)) * d, (3 * kA * d - 10 * kA) * d + 8 * kA);
    return {padded({whole + shift - 1, scale}).value, {weight, math::negate_if(k >= 2, slope * scale)}};
  }

  Interpolation interpolation;
  Padding padding;
  Value aligned, size;
};

int taps_per_axis(Interpolation interpolation) {
  return std::array{2, 1, 4}[static_cast<size_t>(interpolation)];
}

// A tap's row-major place in its image or -1, its weight, and the weight's slope along each axis.
Values make_tap(Arguments& arguments) {
  Axis axis = {static_cast<Interpolation>(arguments.next().option),
               static_cast<Padding>(arguments.next().option), arguments.next()};
  Value rest = arguments.next(), place = u32(0), stride = u32(1), inside = constant(Type::Bool, 1);
  std::vector<Sloped> weights;
  while (!arguments.done()) {
    const Value coordinate = arguments.next(), size = arguments.next();
    axis.size = convert(size, coordinate.type());
    const auto [at, weight] = axis.tap(coordinate, rest % taps_per_axis(axis.interpolation));
    rest = rest / taps_per_axis(axis.interpolation);
    inside = inside && math::less_equal(0, at) && math::less(at, axis.size);
    place = place + convert(select(inside, at, 0), Type::U32) * stride;
    stride = stride * size;
    weights.push_back(weight);
  }
  Values results = {select(inside, bitcast(place, Type::I32), -1)};
  for (size_t sloped = 0; sloped <= weights.size(); ++sloped) {
    Value product = like(axis.size, 1);
    for (size_t i = 0; i < weights.size(); ++i)
      product = product * (i + 1 == sloped ? weights[i].slope : weights[i].value);
    results.push_back(product);
  }
  return results;
}

// Everything is laid over (image, channel, grid point, tap).
class Sampler {
 public:
  Sampler(const Tensor& input, const Tensor& grid, int64_t interpolation, int64_t padding, bool aligned,
          bool with_slopes)
      : images_(input.flatten(2)) {
    at::native::check_grid_sampler_common(input, grid);
    input.dim() == 5 ? at::native::check_grid_sampler_3d(input, grid, interpolation)
                     : at::native::check_grid_sampler_2d(input, grid);
    expect(is_in(kFloat, input.scalar_type()) && grid.dtype() == input.dtype() && interpolation >= 0 &&
           interpolation < 3 && padding >= 0 && padding < 3 && images_.size(2) <= INT32_MAX);
    const Tensor points = grid.flatten(1, -2).unsqueeze(1);
    const int64_t axes = grid.size(-1);
    int64_t taps = 1;
    Operands operands = {Operand::option(interpolation), Operand::option(padding), scalar(aligned, at::kBool),
                         coordinate(4, 3)};
    for (int64_t axis = 0; axis < axes; ++axis) {
      operands =
          operands + Operands{element(points.narrow(3, axis, 1)), Operand::word(input.size(-1 - axis))};
      taps *= taps_per_axis(static_cast<Interpolation>(interpolation));
    }
    places_ = empty({input.size(0), 1, points.size(2), taps}, input.options().dtype(at::kInt));
    Views outputs = {output_of(places_)};
    for (int64_t i = 0; i <= (with_slopes ? axes : 0); ++i)
      outputs.push_back(
          output_of(weights_.emplace_back(at::empty_like(places_, math_dtype(input.scalar_type())))));
    map(queue_of(input), to_dims(places_.sizes()), outputs, {Function::lengthy(make_tap), operands});
  }

  void sample(const Tensor& out) const {
    sum(out.flatten(2), 8, weights_[0], math_scalar(1, out.scalar_type()));
  }

  void grid_gradient(const Tensor& out, const Tensor& grad) const {
    const Tensor upstream = grad.flatten(2).unsqueeze(3);
    for (size_t axis = 1; axis < weights_.size(); ++axis)
      sum(out.flatten(1, -2).select(2, axis - 1), 2 | 8, weights_[axis], element(upstream));
  }

  Tensor input_gradient(const Tensor& grad) const {
    const Tensor upstream = grad.flatten(2);
    Tensor sums = at::zeros(images_.sizes(), weights_[0].options());
    for (int64_t tap = 0; tap < places_.size(3); ++tap) {
      const Tensor place = places_.select(3, tap);
      sums.scatter_add_(2, place.clamp_min(0).to(at::kLong).expand(upstream.sizes()),
                        upstream.mul(weights_[0].select(3, tap)).masked_fill_(place.lt(0), 0));
    }
    return sums.to(grad.scalar_type());
  }

 private:
  void sum(const Tensor& out, AxisSet axes, const Tensor& weights, const Operand& factor) const {
    const auto term = [](const Argument& images, Value base, Value stride, Value place, Value weight,
                         Value scale) {
      return select(place < 0, 0, images.table.load(base + bitcast(max(place, 0), Type::U32) * stride)) *
             weight * scale;
    };
    reduce_into(out, places_.expand({-1, images_.size(1), -1, -1}), axes,
                {term,
                 {table(images_), leading_offset(images_, 2, 4), Operand::word(images_.stride(2)),
                  element(places_), element(weights), factor}},
                {.type = math_type(out.scalar_type())});
  }

  Tensor images_, places_;
  std::vector<Tensor> weights_;  // the weights themselves, and then their slopes
};

at::DimVector sampled_sizes(const Tensor& input, const Tensor& grid) {
  at::DimVector sizes(input.sizes().slice(0, 2));
  sizes.append(grid.sizes().begin() + 1, grid.sizes().end() - 1);
  return sizes;
}

Tensor grid_sample(const Tensor& input, const Tensor& grid, int64_t interpolation, int64_t padding,
                   bool aligned) {
  const Sampler sampler(input, grid, interpolation, padding, aligned, false);
  Tensor out = empty(sampled_sizes(input, grid), input.options());
  sampler.sample(out);
  return out;
}

std::tuple<Tensor, Tensor> grid_sample_backward(const Tensor& grad, const Tensor& input, const Tensor& grid,
                                                int64_t interpolation, int64_t padding, bool aligned,
                                                std::array<bool, 2> wanted) {
  const Sampler sampler(input, grid, interpolation, padding, aligned, true);
  expect(grad.sizes() == IntArrayRef(sampled_sizes(input, grid)) && grad.dtype() == input.dtype());
  const Tensor of_grid = empty(grid.sizes(), grid.options());
  sampler.grid_gradient(of_grid, grad);
  return {wanted[0] ? sampler.input_gradient(grad).view(input.sizes()) : Tensor(), of_grid};
}

}  // namespace

ANYGPU_OPERATORS {
  for (const std::string name : {"grid_sampler_2d", "grid_sampler_3d"}) {
    implement(name, grid_sample);
    implement(name + "_backward", grid_sample_backward);
  }
}

}  // namespace anygpu::backend
