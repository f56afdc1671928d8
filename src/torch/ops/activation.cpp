#include <ATen/ops/elu_backward_meta.h>
#include <ATen/ops/elu_meta.h>
#include <ATen/ops/gelu_backward_meta.h>
#include <ATen/ops/gelu_meta.h>
#include <ATen/ops/glu_meta.h>
#include <ATen/ops/hardshrink_backward_meta.h>
#include <ATen/ops/hardshrink_meta.h>
#include <ATen/ops/hardsigmoid_backward_meta.h>
#include <ATen/ops/hardsigmoid_meta.h>
#include <ATen/ops/hardtanh_native.h>
#include <ATen/ops/leaky_relu_backward_meta.h>
#include <ATen/ops/leaky_relu_meta.h>
#include <ATen/ops/mish_meta.h>
#include <ATen/ops/relu_native.h>
#include <ATen/ops/sigmoid_backward_meta.h>
#include <ATen/ops/silu_backward_meta.h>
#include <ATen/ops/silu_meta.h>
#include <ATen/ops/softplus_backward_meta.h>
#include <ATen/ops/softplus_meta.h>
#include <ATen/ops/softshrink_backward_meta.h>
#include <ATen/ops/softshrink_meta.h>
#include <ATen/ops/tanh_backward_meta.h>
#include <ATen/ops/threshold_backward_meta.h>
#include <ATen/ops/threshold_meta.h>

#include <numbers>

#include "math/arithmetic.h"
#include "math/complex.h"
#include "math/error_function.h"
#include "math/exponential.h"
#include "math/trigonometric.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using Iter = at::TensorIteratorBase;
using math::less;
using math::less_equal;

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2,
                 kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kGeluCubic = 0.044715;

Value normal_cdf(Value x) { return 0.5 * (1 + math::erf(x * kSqrtHalf)); }
Value gelu_tanh(Value x) { return math::tanh(kSqrtTwoOverPi * (x + kGeluCubic * (x * x * x))); }

void gelu(const Iter& iter, std::string_view approximate) {
  const auto exact = [](Value x) { return x * normal_cdf(x); };
  const auto quick = [](Value x) { return 0.5 * x * (1 + gelu_tanh(x)); };
  expect(approximate == "none" || approximate == "tanh");
  pointwise(iter, kFloat, approximate == "tanh" ? Function(quick) : exact);
}

void gelu_backward(const Iter& iter, std::string_view approximate) {
  const auto exact = [](Value grad, Value x) {
    return grad * (normal_cdf(x) + x * (kSqrtTwoOverPi / 2 * math::exp(x * x * -0.5)));
  };
  const auto quick = [](Value grad, Value x) {
    const Value t = gelu_tanh(x);
    return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * (kSqrtTwoOverPi * (1 + 3 * kGeluCubic * (x * x))));
  };
  expect(approximate == "none" || approximate == "tanh");
  pointwise(iter, kFloat, approximate == "tanh" ? Function(quick) : exact);
}

Value silu_backward(Value grad, Value x) {
  const Value gate = math::sigmoid(x);
  return grad * math::conj(gate * (1 + x * (1 - gate)));
}

Value mish_gate(Value x) { return math::tanh(math::log1p(math::exp(x))); }

Value mish_backward(Value grad, Value x) {
  const Value gate = mish_gate(x);
  return grad * (gate + x * math::sigmoid(x) * (1 - gate * gate));
}

Value elu(Value x, Value alpha, Value scale, Value input_scale) {
  return select(less(x, 0), math::expm1(x * input_scale) * (alpha * scale), x * scale);
}

Value elu_backward(Value grad, Value x, Value alpha, Value scale, Value input_scale,
                   const Argument& is_result) {
  const Value slope = is_result.option != 0 ? x + alpha * scale : alpha * scale * math::exp(x * input_scale);
  return select(less_equal(x, 0), grad * input_scale * slope, grad * scale);
}

Value softplus(Value x, Value beta, Value threshold) {
  return select(less(threshold, x * beta), x, math::divide(math::log1p(math::exp(x * beta)), beta));
}

Value softplus_backward(Value grad, Value x, Value beta, Value threshold) {
  const Value grown = math::exp(x * beta);
  return select(less(threshold, x * beta), grad, math::divide(grad * grown, grown + 1));
}

Value relu6_of_shifted(Value x) { return math::minimum(math::maximum(x + 3, 0), 6); }
Value within(Value x, Value bound) { return less_equal(-bound, x) && less_equal(x, bound); }
Value shrink_backward(Value grad, Value x, Value bound) { return select(within(x, bound), 0, grad); }
Value softshrink(Value x, Value bound) {
  return select(less(bound, x), x - bound, select(less(x, -bound), x + bound, x * 0));
}

void shrink(const Iter& iter, Function function, const Scalar& bound) {
  pointwise(iter, kFloat, function, {scalar(bound, iter.common_dtype())});
}

Value hardswish(Value x) { return math::divide(x * relu6_of_shifted(x), 6); }
Value hardswish_backward(Value grad, Value x) {
  return select(less_equal(x, -3), 0, select(less(x, 3), grad * (math::divide(x, 3) + 0.5), grad));
}
Value log_sigmoid(Value x) { return math::minimum(x, 0) - math::log1p(math::exp(-math::abs(x))); }

Value glu_gate_backward(Value grad, Value x, Value gate) {
  const Value open = math::sigmoid(gate);
  return (1 - open) * open * x * grad;
}

Tensor glu_backward(const Tensor& grad, const Tensor& self, int64_t dim) {
  expect(self.dim() > 0 && self.size(dim) % 2 == 0);
  Tensor result = empty(self.sizes(), self.options());
  const std::vector<Tensor> halves = self.tensor_split(2, dim), results = result.tensor_split(2, dim);
  map_floats(results[0], {grad, halves[1]},
             [](Value upstream, Value gate) { return upstream * math::sigmoid(gate); });
  map_floats(results[1], {grad, halves[0], halves[1]}, glu_gate_backward);
  return result;
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using S = const Scalar&;
  implement("relu", at::native::relu);
  implement("relu_", at::native::relu_);
  pointwise<structured_threshold>("threshold", kSigned, [](Value x, Value other, Value limit, Value value) {
    return select(less_equal(x, limit), value, other);
  });
  pointwise<structured_threshold_backward>(
      "threshold_backward", kSigned,
      [](Value x, Value grad, Value limit) { return select(less_equal(x, limit), 0, grad); });
  pointwise<structured_leaky_relu>("leaky_relu", kFloat,
                                   [](Value x, Value slope) { return select(less(0, x), x, x * slope); });
  pointwise<structured_leaky_relu_backward>(
      "leaky_relu_backward", kFloat,
      [](Value x, Value grad, Value slope) { return select(less(0, x), grad, grad * slope); });
  implement("_prelu_kernel", [](T self, T weight) {
    return map_floats({}, {self, weight},
                      [](Value x, Value slope) { return select(less(0, x), x, x * slope); });
  });
  implement("_prelu_kernel_backward", [](T grad, T self, T weight) {
    return std::tuple(map_floats({}, {grad, self, weight},
                                 [](Value upstream, Value x, Value slope) {
                                   return select(less(0, x), upstream, slope * upstream);
                                 }),
                      map_floats({}, {grad, self, weight}, [](Value upstream, Value x) {
                        return select(less(0, x), 0, x * upstream);
                      }));
  });
  pointwise<structured_elu>("elu", kFloat, elu);
  pointwise<structured_elu_backward>("elu_backward", kFloat, elu_backward);
  structured<structured_gelu>(
      "gelu", [](const Iter& iter, T, std::string_view approximate) { gelu(iter, approximate); });
  structured<structured_gelu_backward>(
      "gelu_backward",
      [](const Iter& iter, T, T, std::string_view approximate) { gelu_backward(iter, approximate); });
  pointwise<structured_silu>("silu", kFloating, [](Value x) { return math::divide(x, 1 + math::exp(-x)); });
  pointwise<structured_silu_backward>("silu_backward", kFloating, silu_backward);
  pointwise<structured_mish>("mish", kFloat, [](Value x) { return x * mish_gate(x); });
  implement("mish_backward", [](T grad, T self) { return map_floats({}, {grad, self}, mish_backward); });
  pointwise<structured_softplus>("softplus", kFloat, softplus);
  pointwise<structured_softplus_backward>("softplus_backward", kFloat, softplus_backward);
  pointwise<structured_sigmoid_backward>("sigmoid_backward", kFloating, [](Value grad, Value y) {
    return grad * math::conj(1 - y) * math::conj(y);
  });
  pointwise<structured_tanh_backward>("tanh_backward", kFloating,
                                      [](Value grad, Value y) { return grad * math::conj(1 - y * y); });
  structured<structured_glu>("glu", [](auto& op, T self, int64_t dim) {
    // The meta function's iterator borrows halves that are gone by now.
    map_floats(op.out(), self.tensor_split(2, dim),
               [](Value x, Value gate) { return x * math::sigmoid(gate); });
  });
  implement("glu_backward", glu_backward);
  implement("log_sigmoid_forward", [](T self) {
    return std::tuple(map_floats(empty(self.sizes(), self.options()), {self}, log_sigmoid),
                      empty({0}, self.options()));
  });
  implement("log_sigmoid_backward", [](T grad, T self, T) {
    return map_floats({}, {grad, self}, [](Value upstream, Value x) { return upstream * math::sigmoid(-x); });
  });

  pointwise<structured_hardsigmoid>("hardsigmoid", kFloat,
                                    [](Value x) { return math::divide(relu6_of_shifted(x), 6); });
  pointwise<structured_hardsigmoid_backward>("hardsigmoid_backward", kFloat, [](Value grad, Value x) {
    return select(less(-3, x) && less(x, 3), grad * (1.0 / 6), 0);
  });
  implement("hardswish", [](T self) { return map_floats({}, {self}, hardswish); });
  implement("hardswish_", [](Tensor& self) -> Tensor& { return map_floats(self, {self}, hardswish), self; });
  implement("hardswish_backward",
            [](T grad, T self) { return map_floats({}, {grad, self}, hardswish_backward); });
  implement("hardtanh", at::native::hardtanh);
  implement("hardtanh_", at::native::hardtanh_);
  implement("hardtanh.out", at::native::hardtanh_out);
  implement("hardtanh_backward", [](T grad, T self, S lowest, S highest) {
    const auto gate = [](Value upstream, Value x, Value low, Value high) {
      return select(less_equal(x, low) || less_equal(high, x), 0, upstream);
    };
    return map_floats({}, {grad, self}, gate,
                      {math_scalar(lowest, self.scalar_type()), math_scalar(highest, self.scalar_type())});
  });
  structured<structured_hardshrink>("hardshrink", [](const Iter& iter, T, S bound) {
    shrink(iter, [](Value x, Value limit) { return shrink_backward(x, x, limit); }, bound);
  });
  structured<structured_hardshrink_backward>(
      "hardshrink_backward", [](const Iter& iter, T, T, S bound) { shrink(iter, shrink_backward, bound); });
  pointwise<structured_softshrink>("softshrink", kFloat, softshrink);
  structured<structured_softshrink_backward>(
      "softshrink_backward", [](const Iter& iter, T, T, S bound) { shrink(iter, shrink_backward, bound); });
  implement_out("hardswish.out", "hardswish");
  implement_out("log_sigmoid_forward.output", "log_sigmoid_forward");
}

}  // namespace anygpu::backend
