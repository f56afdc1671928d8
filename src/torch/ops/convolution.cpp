#include <ATen/native/ConvUtils.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include <numeric>

#include "kernels/contract.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

// A convolution relates an image, a weight and a response. Any of the three is a contraction of the other
// two, over the axes (group, batch, response channel, image channel, places..., taps...). Transposing swaps
// image and response.
class Convolution {
 public:
  Convolution(const Tensor& image, const Tensor& weight, const Tensor& response, IntArrayRef stride,
              IntArrayRef padding, IntArrayRef dilation, int64_t groups)
      : stride_(stride),
        padding_(padding),
        dilation_(dilation),
        rank_(weight.dim() - 2),
        image_sizes_(image.sizes().slice(2)),
        shape_{groups, image.size(0), weight.size(0) / groups, weight.size(1)} {
    for (const int64_t size : response.sizes().slice(2)) shape_.push_back(size);
    for (const int64_t size : weight.sizes().slice(2)) shape_.push_back(size);
    for (size_t d = 0; d < rank_; ++d) slides_ |= shape_[tap(d)] > 1 || stride[d] > 1 || padding[d] > 0;
  }

  // Tiles read vectors of channels, or of places if no window moves along them. Other layouts are worth a
  // copy.
  Tensor readable(const Tensor& tensor, bool is_windowed) const {
    const int64_t lanes = 16 / tensor.element_size(), channels = tensor.size(1) / shape_[kGroup];
    const bool places_serve =
        !(is_windowed && slides_) && tensor.is_contiguous() && tensor.stride(1) % lanes == 0;
    return places_serve || channels % lanes != 0 ? tensor : channels_innermost(tensor);
  }

  static Tensor channels_innermost(const Tensor& tensor) {
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1);
  }

  void respond(const Tensor& response, const Tensor& image, const Tensor& weight, const Tensor& bias) const {
    contract(queue_of(response), {shape_,
                                  bit(kOut),
                                  bit(kBatch) | places(),
                                  bit(kIn) | taps(),
                                  {weights(view_of(weight))},
                                  windows(image),
                                  plus(bias, kOut),
                                  over(output_of(response), kOut)});
  }

  void weigh(const Tensor& weight, const Tensor& image, const Tensor& response) const {
    contract(queue_of(weight), {shape_,
                                bit(kOut),
                                bit(kIn) | taps(),
                                bit(kBatch) | places(),
                                {over(view_of(response), kOut)},
                                windows(image),
                                {},
                                weights(output_of(weight))});
  }

  // Each phase of the stride is reached by its own taps, so it is a convolution of its own with no wasted
  // work.
  void project(const Tensor& image, const Tensor& response, const Tensor& weight, const Tensor& bias) const {
    for (int64_t phases = 0; phases < c10::multiply_integers(stride_); ++phases) {
      Contraction part = {shape_,
                          bit(kIn),
                          bit(kBatch) | places(),
                          bit(kOut) | taps(),
                          {weights(view_of(weight))},
                          {over(view_of(response), kOut)},
                          plus(bias, kIn),
                          over(output_of(image), kIn)};
      int64_t rest = phases;
      for (size_t d = 0; d < rank_; rest /= stride_[d++]) restrict_to_phase(part, d, rest % stride_[d]);
      contract(queue_of(image), part);
    }
  }

 private:
  static constexpr size_t kGroup = 0, kBatch = 1, kOut = 2, kIn = 3, kFirstPlace = 4;

  static AxisSet bit(size_t axis) { return AxisSet{1} << axis; }
  static size_t place(size_t d) { return kFirstPlace + d; }
  size_t tap(size_t d) const { return kFirstPlace + rank_ + d; }
  AxisSet places() const { return (bit(rank_) - 1) << kFirstPlace; }
  AxisSet taps() const { return places() << rank_; }

  // An image's or a response's view, with its channels on `channel_axis`.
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
    Window& window = factor.windows.push_back({Dims(shape.size(), 0), offset, size});
    window.strides[place(d)] = by_place;
    window.strides[tap(d)] = by_tap;
  }

  Factor windows(const Tensor& image) const {
    Factor factor = {over(view_of(image), kIn)};
    for (size_t d = 0; d < rank_; ++d)
      slide(factor, shape_, d, -padding_[d], stride_[d], dilation_[d], image_sizes_[d]);
    return factor;
  }

  void restrict_to_phase(Contraction& part, size_t d, int64_t phase) const {
    const int64_t stride = stride_[d], common = std::gcd(stride, dilation_[d]), tap_step = stride / common;
    int64_t first = 0;
    while (first < shape_[tap(d)] && (phase + padding_[d] - first * dilation_[d]) % stride != 0) ++first;
    part.shape[place(d)] = ceil_div(image_sizes_[d] - phase, stride);
    part.shape[tap(d)] = ceil_div(shape_[tap(d)] - first, tap_step);
    part.left.view.offset += first * part.left.view.strides[tap(d)];
    part.left.view.strides[tap(d)] *= tap_step;
    part.output.offset += phase * part.output.strides[place(d)];
    part.output.strides[place(d)] *= stride;
    slide(part.right, part.shape, d, (phase + padding_[d] - first * dilation_[d]) / stride, 1,
          -dilation_[d] / common, shape_[place(d)]);
  }

  Expression plus(const Tensor& bias, size_t channel_axis) const {
    if (!bias.defined()) return {};
    View view = view_of(bias);
    view.strides = Dims(shape_.size(), 0);
    view.strides[channel_axis] = bias.stride(0);
    view.strides[kGroup] = shape_[channel_axis] * bias.stride(0);
    return {[](Value shift, Value sum) { return sum + shift; }, {Operand::element(view)}};
  }

  IntArrayRef stride_, padding_, dilation_;
  size_t rank_;
  IntArrayRef image_sizes_;
  Dims shape_;
  bool slides_ = false;
};

at::MemoryFormat result_format(const Tensor& input, const Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format;
}

void check_types(const Tensor& input, const Tensor& other, const char* name) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_in(kSigned, input.scalar_type()), "convolution is not implemented for ",
                              input.dtype());
  TORCH_CHECK(!other.defined() || input.options().type_equal(other.options()), "Input type (",
              input.toString(), ") and ", name, " type (", other.toString(), ") should be the same");
}

// The weight in the order of the tensor that it meets.
Tensor matched(const Tensor& weight, const Tensor& other) {
  return other.stride(1) == 1 ? Convolution::channels_innermost(weight) : weight;
}

Tensor convolve(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& optional_bias,
                IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                IntArrayRef output_padding, int64_t groups) {
  const Tensor bias = given(optional_bias);
  check_types(input, weight, "weight");
  check_types(input, bias, "bias");
  for (size_t d = 0; transposed && d < stride.size(); ++d) {
    TORCH_CHECK(output_padding[d] < std::max(stride[d], dilation[d]),
                "output padding must be smaller than either stride or dilation");
  }
  const std::vector<int64_t> sizes =
      transposed ? at::native::conv_input_size(input.sizes(), weight.sizes(), padding, output_padding, stride,
                                               dilation, groups)
                 : at::native::conv_output_size(input.sizes(), weight.sizes(), padding, stride, dilation);
  Tensor out = empty(
      sizes, input.options().memory_format(transposed && input.dim() == 5 ? at::MemoryFormat::Contiguous
                                                                          : result_format(input, weight)));
  const Convolution convolution(transposed ? out : input, weight, transposed ? input : out, stride, padding,
                                dilation, groups);
  const Tensor source = convolution.readable(input, true), weights = matched(weight, source);
  transposed ? convolution.project(out, source, weights, bias)
             : convolution.respond(out, source, weights, bias);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> convolve_backward(const Tensor& grad, const Tensor& input,
                                                     const Tensor& weight, IntArrayRef stride,
                                                     IntArrayRef padding, IntArrayRef dilation,
                                                     bool transposed, IntArrayRef, int64_t groups,
                                                     std::array<bool, 3> wanted) {
  check_types(input, weight, "weight");
  check_types(input, grad, "gradient");
  const at::MemoryFormat format = result_format(input, weight);
  const Convolution convolution(transposed ? grad : input, weight, transposed ? input : grad, stride, padding,
                                dilation, groups);
  const Tensor upstream = convolution.readable(grad, transposed || wanted[0]);
  Tensor of_input, of_weight, of_bias;
  if (wanted[0]) {
    of_input = empty(input.sizes(), input.options().memory_format(format));
    const Tensor weights = matched(weight, upstream);
    transposed ? convolution.respond(of_input, upstream, weights, {})
               : convolution.project(of_input, upstream, weights, {});
  }
  if (wanted[1]) {
    const Tensor source = convolution.readable(input, !transposed);
    const Tensor &image = transposed ? upstream : source, &response = transposed ? source : upstream;
    of_weight = image.stride(1) == 1 ? empty(weight.movedim(1, -1).sizes(), weight.options()).movedim(-1, 1)
                                     : empty(weight.sizes(), weight.options());
    convolution.weigh(of_weight, image, response);
    of_weight = of_weight.contiguous(format);
  }
  at::DimVector shared_axes = {0};
  for (int64_t axis = 2; axis < grad.dim(); ++axis) shared_axes.push_back(axis);
  if (wanted[2]) of_bias = grad.sum(shared_axes);
  return {of_input, of_weight, of_bias};
}

}  // namespace

ANYGPU_OPERATORS {
  implement("convolution_overrideable", convolve);
  implement("convolution_backward_overrideable", convolve_backward);
}

// The CPU has no kernels of these names, and the fallback needs them for float64 on a GPU that lacks it.
TORCH_LIBRARY_IMPL(aten, CPU, library) {
  using T = const Tensor&;
  using List = IntArrayRef;
  library.impl("convolution_overrideable", &at::convolution);
  library.impl("convolution_backward_overrideable",
               [](T grad, T input, T weight, List stride, List padding, List dilation, bool transposed,
                  List output_padding, int64_t groups, std::array<bool, 3> wanted) {
                 return at::convolution_backward(grad, input, weight, grad.size(1), stride, padding, dilation,
                                                 transposed, output_padding, groups, wanted);
               });
}

}  // namespace anygpu::backend
