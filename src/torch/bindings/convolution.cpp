#include <ATen/native/ConvUtils.h>

#include "ops/products.h"
#include "torch/registry.h"

namespace anygpu::backend::convolution {
namespace {

at::MemoryFormat result_format(T input, T weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format;
}

void check_types(T input, T other, const char* name) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_in(kSigned, input.scalar_type()), "convolution is not implemented for ",
                              input.dtype());
  TORCH_CHECK(!other.defined() || input.options().type_equal(other.options()), "Input type (",
              input.toString(), ") and ", name, " type (", other.toString(), ") should be the same");
}

Tensor convolve(T input, T weight, Optional optional_bias, IntArrayRef stride, IntArrayRef padding,
                IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups) {
  const Tensor bias = given(optional_bias);
  check_types(input, weight, "weight");
  check_types(input, bias, "bias");
  for (size_t d = 0; transposed && d < stride.size(); ++d) {
    TORCH_CHECK(output_padding[d] < std::max(stride[d], dilation[d]),
                "output padding must be smaller than either stride or dilation");
  }
  const std::vector<int64_t> sizes =
      transposed ? native::conv_input_size(input.sizes(), weight.sizes(), padding, output_padding, stride,
                                           dilation, groups)
                 : native::conv_output_size(input.sizes(), weight.sizes(), padding, stride, dilation);
  TORCH_CHECK(std::all_of(sizes.begin() + 2, sizes.end(), [](int64_t size) { return size > 0; }),
              "Given input size ", input.sizes(), ", the calculated output size ", IntArrayRef(sizes),
              " is too small");
  const at::MemoryFormat format =
      transposed && input.dim() == 5 ? at::MemoryFormat::Contiguous : result_format(input, weight);
  return computed(empty(sizes, input.options().memory_format(format)), ops::convolve, input, weight, bias,
                  {to_dims(stride), to_dims(padding), to_dims(dilation), groups, transposed});
}

std::tuple<Tensor, Tensor, Tensor> convolve_backward(T grad, T input, T weight, IntArrayRef stride,
                                                     IntArrayRef padding, IntArrayRef dilation,
                                                     bool transposed, IntArrayRef, int64_t groups,
                                                     std::array<bool, 3> wanted) {
  check_types(input, weight, "weight");
  check_types(input, grad, "gradient");
  const at::MemoryFormat format = result_format(input, weight);
  Tensor of_input, of_weight, of_bias;
  if (wanted[0]) of_input = empty(input.sizes(), input.options().memory_format(format));
  if (wanted[1]) of_weight = empty(weight.sizes(), weight.options().memory_format(format));
  ops::convolve_backward(of_input, of_weight, grad, input, weight,
                         {to_dims(stride), to_dims(padding), to_dims(dilation), groups, transposed});
  at::DimVector shared_axes = {0};
  for (int64_t axis = 2; axis < grad.dim(); ++axis) shared_axes.push_back(axis);
  if (wanted[2]) of_bias = grad.sum(shared_axes);
  return {of_input, of_weight, of_bias};
}

ANYGPU_OPERATORS {
  implement("convolution_overrideable", convolve);
  implement("convolution_backward_overrideable", convolve_backward);
}

// The CPU has no kernels of these names, and the fallback needs them for float64 on a GPU that lacks it.
TORCH_LIBRARY_IMPL(aten, CPU, library) {
  using List = IntArrayRef;
  library.impl("convolution_overrideable", &at::convolution);
  library.impl("convolution_backward_overrideable",
               [](T grad, T input, T weight, List stride, List padding, List dilation, bool transposed,
                  List output_padding, int64_t groups, std::array<bool, 3> wanted) {
                 return at::convolution_backward(grad, input, weight, grad.size(1), stride, padding, dilation,
                                                 transposed, output_padding, groups, wanted);
               });
}

}  // namespace
}  // namespace anygpu::backend::convolution
