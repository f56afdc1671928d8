#include "ops/activations.h"
#include "web/calls.h"

namespace anygpu::web {

// By the names that JavaScript knows them by.
const std::vector<std::pair<const char*, kernels::Function>>& formulas() {
  using namespace ops;
  // clang-format off
  static const std::vector<std::pair<const char*, Function>> kFormulas = {
      {"abs", math::abs}, {"neg", neg}, {"sign", math::sign}, {"square", square}, {"cube", cube}, {"frac", frac},
      {"floor", math::floor}, {"ceil", math::ceil}, {"trunc", math::trunc}, {"round", math::round},
      {"reciprocal", reciprocal}, {"sqrt", math::sqrt}, {"rsqrt", rsqrt}, {"exp", math::exp}, {"exp2", math::exp2},
      {"expm1", math::expm1}, {"log", math::log}, {"log2", math::log2}, {"log10", math::log10}, {"log1p", math::log1p},
      {"sin", math::sin}, {"cos", math::cos}, {"tan", math::tan}, {"asin", math::asin}, {"acos", math::acos},
      {"atan", math::atan}, {"sinh", math::sinh}, {"cosh", math::cosh}, {"tanh", math::tanh}, {"asinh", math::asinh},
      {"acosh", math::acosh}, {"atanh", math::atanh}, {"sinc", sinc}, {"erf", math::erf}, {"sigmoid", sigmoid},
      {"isnan", is_nan}, {"isinf", is_inf}, {"isfinite", is_finite}, {"logical_not", is_zero},
      {"add", add}, {"sub", sub}, {"mul", mul}, {"div", divide}, {"pow", math::pow}, {"atan2", math::atan2},
      {"hypot", math::hypot}, {"copysign", math::copysign}, {"xlogy", xlogy}, {"logaddexp", logaddexp},
      {"logaddexp2", logaddexp2}, {"maximum", maximum}, {"minimum", minimum}, {"lerp", ops::lerp},
      {"remainder", math::remainder}, {"floor_divide", floor_divide}, {"eq", math::equal}, {"ne", not_equal},
      {"lt", math::less}, {"le", math::less_equal}, {"gt", ops::greater}, {"ge", ops::greater_equal},
      {"logical_and", ops::logical_and}, {"logical_or", ops::logical_or}, {"logical_xor", logical_xor},
      {"where", lang::select}, {"threshold_backward", threshold_backward}, {"leaky_relu", leaky_relu},
      {"leaky_relu_backward", leaky_relu_backward}, {"gelu", gelu}, {"gelu_backward", gelu_backward},
      {"tanh_gelu", tanh_gelu}, {"tanh_gelu_backward", tanh_gelu_backward}, {"silu", silu},
      {"silu_backward", silu_backward}, {"softplus", softplus}, {"softplus_backward", softplus_backward},
      {"log_sigmoid", log_sigmoid}, {"log_sigmoid_backward", log_sigmoid_backward},
      {"sigmoid_backward", sigmoid_backward}, {"tanh_backward", tanh_backward},
      {"elu", elu}, {"elu_backward", elu_backward<false>}, {"mish", mish}, {"mish_backward", mish_backward},
      {"hardsigmoid", hardsigmoid}, {"hardsigmoid_backward", hardsigmoid_backward}, {"hardswish", hardswish},
      {"hardswish_backward", hardswish_backward}, {"round_finer", round_finer}, {"round_coarser", round_coarser},
      {"fmod", math::fmod}, {"bitwise_not", bitwise_not}, {"bitwise_and", bitwise_and}, {"bitwise_or", bitwise_or},
      {"bitwise_xor", bitwise_xor}};
  // clang-format on
  return kFormulas;
}

}  // namespace anygpu::web
