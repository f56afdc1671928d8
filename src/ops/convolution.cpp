#include "kernels/contract/contract.h"
#include "ops/products.h"

namespace anygpu::ops {
namespace {

Array channels_innermost(const Array& array) { return contiguous(array.move_axis(1, -1)).move_axis(-1, 1); }

// The weight in the order of the array that it meets.
Array matched(const Array& weight, const Array& other) {
  return other.stride(1) == 1 ? channels_innermost(weight) : weight;
}

Array empty_image(Launcher& launcher, const Dims& shape, DType dtype, bool channels_last) {
  if (!channels_last) return empty(launcher, shape, dtype);
  return empty(launcher, Array(nullptr, dtype, 0, shape, shape).move_axis(1, -1).shape, dtype)
      .move_axis(-1, 1);
}

// Any of a convolution's image, weight and output is a contraction of the other two, over the axes (group,
// batch, output channel, image channel, places..., taps..., phases...). Transposing swaps image and output.
class Geometry {
 public:
  Geometry(const Array& image, const Array& weight, const Array& output, const Convolution& convolution)
      : stride_(convolution.stride),
        padding_(convolution.padding),
        dilation_(convolution.dilation),
        rank_(weight.rank() - 2),
        image_sizes_(image.shape.begin() + 2, image.shape.end()),
        shape_{convolution.groups, image.size(0), weight.size(0) / convolution.groups, weight.size(1)} {
    for (size_t d = 0; d < rank_; ++d) shape_.push_back(output.shape[2 + d]);
    for (size_t d = 0; d < rank_; ++d) shape_.push_back(weight.shape[2 + d]);
    for (size_t d = 0; d < rank_; ++d) shape_.push_back(1);
    for (size_t d = 0; d < rank_; ++d) slides_ |= shape_[tap(d)] > 1 || stride_[d] > 1 || padding_[d] > 0;
  }

  // Whether a sum for each of a group's channels of `array` would leave most of a tile empty.
  bool is_thin(const Array& array) const { return is_thin(array.size(1) / shape_[kGroup]); }

  // Strips read neighbouring places together, unless they have neighbouring groups.
  Array readable_by_strips(const Array& array) const {
    return array.size(1) / shape_[kGroup] > kThinRows && array.stride(1) == 1 ? contiguous(array) : array;
  }

  // Tiles read vectors of channels, or of places if no window moves. Other layouts are worth a copy.
  Array readable(const Array& array, bool is_windowed) const {
    const int64_t lanes = 16 / size_of(array.dtype), channels = array.size(1) / shape_[kGroup];
    const bool places_serve =
        !(is_windowed && slides_) && array.is_contiguous() && array.stride(1) % lanes == 0;
    return places_serve || channels % lanes != 0 ? array : channels_innermost(array);
  }

  void forward(const Array& output, const Array& image, const Array& weight, const Array& bias) const {
    Contraction sum = {shape_, only_axis(kOut), only_axis(kBatch) | places(), only_axis(kIn) | taps()};
    sum.left = {weights(weight.view())};
    sum.right = windows(image);
    sum.finish = plus(bias, kOut);
    sum.output = over(output.view(), kOut);
    run(output.launcher(), sum, stride_, dilation_);
  }

  void backward_weight(const Array& weight, const Array& image, const Array& output) const {
    Contraction sum = {shape_, only_axis(kOut), only_axis(kIn) | taps(), only_axis(kBatch) | places()};
    sum.left = {over(output.view(), kOut)};
    sum.right = windows(image);
    sum.output = weights(weight.view());
    run(weight.launcher(), sum, stride_, dilation_);
  }

  // Each phase of the stride is reached by its own taps, so it is a convolution of its own with no wasted
  // work. Phases of the same shape share a contraction. If that leaves too many, those with as many taps do,
  // on a canvas with room for the places that only some of them have.
  void backward_data(const Array& image, const Array& output, const Array& weight, const Array& bias) const {
    constexpr int64_t kMostParts = 8;
    if (image.count() == 0) return;
    std::vector<std::vector<Phases>> axes;
    int64_t parts = 1;
    for (size_t d = 0; d < rank_; ++d) parts *= std::ssize(axes.emplace_back(phases_along(d, true)));
    Dims sizes = image.shape;
    Dims margins(rank_, 0);
    if (parts > kMostParts) {
      parts = 1;
      for (size_t d = 0; d < rank_; ++d) {
        parts *= std::ssize(axes[d] = phases_along(d, false));
        for (const Phases& some : axes[d]) {
          margins[d] = std::max(margins[d], -image_place(d, some.first, some.begin));
          sizes[2 + d] =
              std::max(sizes[2 + d], image_place(d, some.first + some.count - 1, some.end - 1) + 1);
        }
        sizes[2 + d] += margins[d];
      }
    }
    Array canvas = image.shape == sizes
                       ? image
                       : empty_image(image.launcher(), sizes, image.dtype, image.stride(1) == 1);
    if (leaves_gaps()) bias.exists() ? copy(canvas.move_axis(1, -1), bias) : fill(canvas);
    for (int64_t index = 0; index < parts; ++index) {
      Contraction part = {shape_, only_axis(kIn), only_axis(kBatch) | places(), only_axis(kOut) | taps()};
      part.left = {weights(weight.view())};
      part.right = {over(output.view(), kOut)};
      part.finish = plus(bias, kIn);
      part.output = over(canvas.view(), kIn);
      int64_t rest = index, phases = 1;
      for (size_t d = 0; d < rank_; rest /= std::ssize(axes[d++])) {
        restrict_to(part, d, axes[d][rest % axes[d].size()], margins[d]);
        phases *= part.shape[phase(d)];
      }
      // Phases read the same output, so they can fill a tile that has too few channels.
      constexpr int64_t kTileRows = 32;
      if (shape_[kIn] < kTileRows && shape_[kIn] * phases >= kTileRows) part.rows |= taps() << rank_;
      Dims by_tap;
      for (size_t d = 0; d < rank_; ++d) by_tap.push_back(backward_dilation(d));
      run(image.launcher(), part, Dims(rank_, 1), by_tap);
    }
    if (canvas.storage == image.storage) return;
    for (int64_t d = 0; d < std::ssize(margins); ++d)
      canvas = canvas.slice(2 + d, margins[d], margins[d] + image_sizes_[d]);
    copy(image, canvas);
  }

 private:
  // Along one axis, the `count` phases whose first taps are `first` and those after it. Each has `taps` taps,
  // and the image's places from `begin` to `end`, counted in strides.
  struct Phases {
    int64_t first, count, taps, begin, end;
  };

  static constexpr size_t kGroup = 0, kBatch = 1, kOut = 2, kIn = 3, kFirstPlace = 4;

  static constexpr int64_t kThinRows = 8;

  static size_t place(size_t d) { return kFirstPlace + d; }
  size_t tap(size_t d) const { return kFirstPlace + rank_ + d; }
  size_t phase(size_t d) const { return tap(d) + rank_; }
  AxisSet places() const { return (only_axis(rank_) - 1) << kFirstPlace; }
  AxisSet taps() const { return places() << rank_; }

  bool is_thin(int64_t rows) const { return slides_ && rows <= kThinRows; }

  void run(Launcher& launcher, Contraction& sum, const Dims& by_place, const Dims& by_tap) const {
    if (std::has_single_bit(sum.rows) && is_thin(sum.count_along(sum.rows)))
      sum.sliding = sliding_of(sum, by_place, by_tap);
    contract(launcher, sum);
  }

  // A strip lies along the last axis of places but the one that neighbouring threads need, or else the batch.
  Sliding sliding_of(const Contraction& sum, const Dims& by_place, const Dims& by_tap) const {
    bool needs_last = sum.right.view.strides[kGroup] != 1 || shape_[kGroup] == 1;
    for (size_t d = rank_; d-- > 0;) {
      if (sum.shape[place(d)] > 1 && !std::exchange(needs_last, false))
        return {place(d), tap(d), tap(d + 1 < rank_ ? d + 1 : 0), by_place[d], by_tap[d]};
    }
    // No two taps of different items meet.
    const int64_t apart = std::abs(by_tap.back()) * shape_[tap(rank_ - 1)];
    return {kBatch, tap(rank_ - 1), tap(0), apart, by_tap.back()};
  }

  // An image's or an output's view, with its channels on `channel_axis`.
  View over(View view, size_t channel_axis) const {
    Dims strides(shape_.size(), 0);
    strides[kGroup] = shape_[channel_axis] * view.strides[1];
    strides[kBatch] = view.strides[0];
    strides[channel_axis] = view.strides[1];
    for (size_t d = 0; d < rank_; ++d) strides[place(d)] = view.strides[2 + d];
    view.strides = strides;
    return view;
  }

  View weights(View view) const {
    Dims strides(shape_.size(), 0);
    strides[kGroup] = shape_[kOut] * view.strides[0];
    strides[kOut] = view.strides[0];
    strides[kIn] = view.strides[1];
    for (size_t d = 0; d < rank_; ++d) strides[tap(d)] = view.strides[2 + d];
    view.strides = strides;
    return view;
  }

  // Makes `factor` read coordinate offset + place * by_place + tap * by_tap along `d`, within [0, size).
  void slide(Factor& factor, const Dims& shape, size_t d, int64_t offset, int64_t by_place, int64_t by_tap,
             int64_t size) const {
    const int64_t stride = factor.view.strides[place(d)], tap_reach = (shape[tap(d)] - 1) * by_tap;
    factor.view.offset += offset * stride;
    factor.view.strides[place(d)] = by_place * stride;
    factor.view.strides[tap(d)] = by_tap * stride;
    if (offset + std::min<int64_t>(tap_reach, 0) >= 0 &&
        offset + (shape[place(d)] - 1) * by_place + std::max<int64_t>(tap_reach, 0) < size)
      return;
    Bounds& bounds = factor.bounds.push_back({Dims(shape.size(), 0), offset, size});
    bounds.strides[place(d)] = by_place;
    bounds.strides[tap(d)] = by_tap;
  }

  Factor windows(const Array& image) const {
    Factor factor = {over(image.view(), kIn)};
    for (size_t d = 0; d < rank_; ++d)
      slide(factor, shape_, d, -padding_[d], stride_[d], dilation_[d], image_sizes_[d]);
    return factor;
  }

  // Taps this far apart reach the same phase.
  int64_t tap_period(size_t d) const { return stride_[d] / std::gcd(stride_[d], dilation_[d]); }

  int64_t backward_dilation(size_t d) const { return -dilation_[d] * tap_period(d) / stride_[d]; }

  int64_t image_place(size_t d, int64_t first_tap, int64_t strides) const {
    return strides * stride_[d] + first_tap * dilation_[d] - padding_[d];
  }

  // Whether some phase has no tap.
  bool leaves_gaps() const {
    for (size_t d = 0; d < rank_; ++d) {
      if (std::min(tap_period(d), shape_[tap(d)]) < stride_[d]) return true;
    }
    return false;
  }

  std::vector<Phases> phases_along(size_t d, bool keeps_inside) const {
    std::vector<Phases> all;
    for (int64_t first = 0; first < std::min(tap_period(d), shape_[tap(d)]); ++first) {
      const auto reaching = [&](int64_t place) {
        const int64_t gap = place - image_place(d, first, 0);
        return gap > 0 ? ceil_div(gap, stride_[d]) : gap / stride_[d];
      };
      const Phases one = {first, 1, ceil_div(shape_[tap(d)] - first, tap_period(d)), reaching(0),
                          reaching(image_sizes_[d])};
      if (all.empty() || all.back().taps != one.taps ||
          (keeps_inside && (all.back().begin != one.begin || all.back().end != one.end))) {
        all.push_back(one);
      } else {
        ++all.back().count;
        all.back().begin = one.begin;
      }
    }
    return all;
  }

  void restrict_to(Contraction& part, size_t d, const Phases& phases, int64_t margin) const {
    part.shape[place(d)] = phases.end - phases.begin;
    part.shape[tap(d)] = phases.taps;
    part.shape[phase(d)] = phases.count;
    View &weight = part.left.view, &image = part.output;
    weight.offset += phases.first * weight.strides[tap(d)];
    weight.strides[phase(d)] = weight.strides[tap(d)];
    weight.strides[tap(d)] *= tap_period(d);
    image.offset += (margin + image_place(d, phases.first, phases.begin)) * image.strides[place(d)];
    image.strides[phase(d)] = dilation_[d] * image.strides[place(d)];
    image.strides[place(d)] *= stride_[d];
    slide(part.right, part.shape, d, phases.begin, 1, backward_dilation(d), shape_[place(d)]);
  }

  Expression plus(const Array& bias, size_t channel_axis) const {
    if (!bias.exists()) return {};
    View view = bias.view();
    view.strides = Dims(shape_.size(), 0);
    view.strides[channel_axis] = bias.stride(0);
    view.strides[kGroup] = shape_[channel_axis] * bias.stride(0);
    Operands operands;
    const Input shift = operands.add(Operand::element(view));
    return {[=](Value sum) { return sum + shift; }, operands};
  }

  Dims stride_, padding_, dilation_;
  size_t rank_;
  Dims image_sizes_;
  Dims shape_;
  bool slides_ = false;
};

}  // namespace

void convolve(const Output& out, const Array& input, const Array& weight, const Array& bias,
              const Convolution& convolution) {
  const bool transposed = convolution.transposed;
  const Geometry geometry(transposed ? out : input, weight, transposed ? input : out, convolution);
  const bool is_thin = geometry.is_thin(out);
  const Array source = is_thin ? geometry.readable_by_strips(input) : geometry.readable(input, true),
              weights = is_thin ? weight : matched(weight, source);
  transposed ? geometry.backward_data(out, source, weights, bias)
             : geometry.forward(out, source, weights, bias);
}

void convolve_backward(const Output& of_input, const Output& of_weight, const Array& grad, const Array& input,
                       const Array& weight, const Convolution& convolution) {
  const bool transposed = convolution.transposed;
  const Geometry geometry(transposed ? grad : input, weight, transposed ? input : grad, convolution);
  const bool of_input_is_thin = geometry.is_thin(input),
             of_weight_is_thin = geometry.is_thin(transposed ? input : grad);
  const bool tiles_read_grad =
      (of_input.exists() && !of_input_is_thin) || (of_weight.exists() && !of_weight_is_thin);
  const Array upstream = tiles_read_grad
                             ? geometry.readable(grad, transposed || (of_input.exists() && !of_input_is_thin))
                             : grad;
  if (of_input.exists()) {
    const Array read = of_input_is_thin ? geometry.readable_by_strips(grad) : upstream,
                weights = of_input_is_thin ? weight : matched(weight, upstream);
    transposed ? geometry.forward(of_input, read, weights, {})
               : geometry.backward_data(of_input, read, weights, {});
  }
  if (!of_weight.exists()) return;
  if (of_weight_is_thin)
    return geometry.backward_weight(of_weight, transposed ? grad : input, transposed ? input : grad);
  const Array source = geometry.readable(input, !transposed);
  const Array &image = transposed ? upstream : source, &output = transposed ? source : upstream;
  // Tiles are written in the order in which the image is read.
  const bool channels_last = image.stride(1) == 1,
             fits = (channels_last ? of_weight.move_axis(1, -1) : Array(of_weight)).is_contiguous();
  const Array sums =
      fits ? Array(of_weight) : empty_image(grad.launcher(), weight.shape, weight.dtype, channels_last);
  geometry.backward_weight(sums, image, output);
  if (!fits) copy(of_weight, sums);
}

}  // namespace anygpu::ops
