#include "ops/lookup.h"
#include "ops/resampling.h"

// One kernel turns the grid into taps. The result and both gradients are then sums over those.
namespace anygpu::ops {
namespace {

using Interpolation = GridSampling::Interpolation;
using Padding = GridSampling::Padding;

// A number and its derivative by the grid's coordinate.
struct Sloped {
  Value value, slope;
};

struct Axis {
  Sloped padded(Sloped x) const {
    if (padding == Padding::Zeros) return x;
    if (padding == Padding::Reflection) {
      const Value start = select(aligned, like(size, 0), -0.5), span = select(aligned, size - 1, size);
      const Value rest = fmod(abs(x.value - start), 2 * span), back = rest >= span;
      x = {select(span == 0, 0, select(back, 2 * span - rest, rest) + start),
           negate_if(back ^ (x.value < start), x.slope)};
    }
    const Value low = !less(0, x.value), high = less_equal(size - 1, x.value);
    return {select(low, 0, select(high, size - 1, x.value)), select(low || high, 0, x.slope)};
  }

  // The place of tap number `k`, and its weight.
  std::pair<Value, Sloped> tap(Value coordinate, Value k) const {
    const Value scale = 0.5 * select(aligned, size - 1, size), shift = convert(k, size.type());
    Sloped x = {(coordinate + 1) * scale - select(aligned, like(size, 0), 0.5), scale};
    if (in_pixels) x = {coordinate, like(size, 1)};
    if (interpolation != Interpolation::Bicubic) x = padded(x);
    if (interpolation == Interpolation::Nearest) return {round(x.value), {like(size, 1), like(size, 0)}};
    const Value whole = floor(x.value), t = x.value - whole;
    if (interpolation == Interpolation::Bilinear)
      return {whole + shift, {select(k == 0, 1 - t, t), negate_if(k == 0, x.slope)}};
    // Keys's cubic.
    constexpr double kA = -0.75;
    const Value d = abs(t + (1 - shift)), inner = k == 1 || k == 2;
    const Value weight =
        select(inner, ((kA + 2) * d - (kA + 3)) * d * d + 1, ((kA * d - 5 * kA) * d + 8 * kA) * d - 4 * kA);
    const Value slope =
        select(inner, (3 * (kA + 2) * d - 2 * (kA + 3)) * d, (3 * kA * d - 10 * kA) * d + 8 * kA);
    return {padded({whole + shift - 1, scale}).value, {weight, negate_if(k >= 2, slope * scale)}};
  }

  Interpolation interpolation;
  Padding padding;
  bool in_pixels;
  Value aligned, size;
};

// A grid's taps, over (image, channel, grid point, tap).
class Sampler {
 public:
  Sampler(const GridSampling& sampling, bool with_slopes) : images_(flatten(sampling.images, 2, -1)) {
    expect(images_.size(2) <= INT32_MAX, "it takes images of under 2^31 pixels");
    const Array points = flatten(sampling.grid, 1, -2).unsqueeze(1);
    const int64_t axes = points.size(3);
    const uint8_t per_axis = std::array{2, 1, 4}[static_cast<size_t>(sampling.interpolation)];
    places_ = empty(points.launcher(), {points.size(0), 1, points.size(2), product(Dims(axes, per_axis))},
                    DType::I32);
    for (int64_t i = 0; i <= (with_slopes ? axes : 0); ++i)
      weights_[i] = empty_like(places_, math_dtype(points.dtype));
    Domain each(places_);
    const Input aligned = each.flag(sampling.units == GridSampling::Units::Centres),
                number = each.coordinate(3);
    Few<Input, 3> coordinates, sizes;
    for (int64_t axis = 0; axis < axes; ++axis) {
      coordinates.push_back(each.element(points.slice(3, axis, axis + 1)));
      sizes.push_back(each.word(sampling.images.size(-1 - axis)));
    }
    // A tap's row-major place in its image or -1, its weight, and the weight's slope along each axis.
    const auto make_tap = [=, interpolation = sampling.interpolation, padding = sampling.padding,
                           in_pixels = sampling.units == GridSampling::Units::Pixels] {
      Value rest = number, place = u32(0), stride = u32(1), inside = constant(Type::Bool, 1);
      std::vector<Sloped> weights;
      for (size_t i = 0; i < sizes.size(); ++i) {
        const Axis axis = {interpolation, padding, in_pixels, aligned,
                           convert(sizes[i], coordinates[i].type())};
        const auto [at, weight] = axis.tap(coordinates[i], rest % per_axis);
        rest = rest / per_axis;
        inside = inside && less_equal(0, at) && less(at, axis.size);
        place = place + convert(select(inside, at, 0), Type::U32) * stride;
        stride = stride * sizes[i];
        weights.push_back(weight);
      }
      Values results = {select(inside, bitcast(place, Type::I32), -1)};
      for (size_t sloped = 0; sloped <= weights.size(); ++sloped) {
        Value product = like(coordinates[0], 1);
        for (size_t i = 0; i < weights.size(); ++i)
          product = product * (i + 1 == sloped ? weights[i].slope : weights[i].value);
        results.push_back(product);
      }
      return results;
    };
    each.map({places_, weights_[0], weights_[1], weights_[2], weights_[3]}, Function::lengthy(make_tap));
  }

  // Of each tap's pixel, times its weight, or the slope along axis `sloped - 1`, times `factor`.
  void sum(const Output& out, AxisSet axes, size_t sloped, const Array& factor) const {
    Domain each(out.launcher(), {images_.size(0), images_.size(1), places_.size(2), places_.size(3)});
    const auto term = [images = each.table(images_), base = each.leading_offset(images_, 2),
                       stride = each.word(images_.stride(2)), place = each.element(places_),
                       weight = each.element(weights_[sloped]), scale = each.element(factor)] {
      return select(place < 0, 0, images.load(base + bitcast(max(place, 0), Type::U32) * stride)) * weight *
             scale;
    };
    each.reduce(axes, {out}, term, {.type = out.type()});
  }

  void scatter(const Output& out, const Array& upstream) const {
    const Array sums = out.dtype == weights_[0].dtype ? Array(out) : empty_like(out, weights_[0].dtype);
    fill(sums);
    for (int64_t tap = 0; tap < places_.size(3); ++tap) {
      const Array taken = places_.select(3, tap), indices = empty_like(taken),
                  terms = empty_like(upstream, sums.dtype);
      Domain point(taken), each(terms);
      point.map({indices}, [place = point.element(taken)] { return max(place, 0); });
      each.map({terms}, [grad = each.element(upstream), weight = each.element(weights_[0].select(3, tap)),
                         place = each.element(taken)] { return select(place < 0, 0, grad * weight); });
      Lookup("scatter_add", sums, 2, terms.shape, indices.element(3)).scatter(terms.element(3), Combine::Add);
    }
    if (sums.storage != out.storage) copy(out, sums);
  }

 private:
  Array images_, places_;
  std::array<Array, 4> weights_;  // the weights themselves, and then their slopes
};

}  // namespace

void grid_sample(const Output& out, const GridSampling& sampling) {
  Sampler(sampling, false).sum(flatten(out, 2, -1), only_axis(3), 0, {1, out.dtype});
}

void grid_sample_backward(const Output& of_images, const Output& of_grid, const Array& grad,
                          const GridSampling& sampling) {
  const Sampler sampler(sampling, of_grid.exists());
  const Array upstream = flatten(grad, 2, -1);
  for (int64_t axis = 0; of_grid.exists() && axis < of_grid.size(-1); ++axis)
    sampler.sum(flatten(of_grid, 1, -2).select(2, axis), only_axis(1) | only_axis(3), axis + 1,
                upstream.unsqueeze(3));
  if (of_images.exists()) sampler.scatter(flatten(of_images, 2, -1), upstream);
}

}  // namespace anygpu::ops
