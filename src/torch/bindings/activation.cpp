
#include "ops/activations.h"
#include "torch/registry.h"

namespace anygpu::backend::activation {
namespace {

// The forms are the exact one and that by tanh, each plain and rough.
void gelu(const Iter& iter, std::string_view approximate, const std::array<Function, 4>& forms) {
  expect_valid(approximate == "none" || approximate == "tanh");
  pointwise(iter, kFloat,
            forms[(approximate == "tanh" ? 2 : 0) + (is_16_bit_float(iter.common_dtype()) ? 1 : 0)]);
}

// The CPU rounds the bound to the tensor's dtype.
void shrink(const Iter& iter, const Function& function, S bound) {
  pointwise(iter, kFloat, function, {scalar(bound, iter.common_dtype())});
}

Tensor glu_backward(T grad, T self, int64_t dim) {
  expect_valid(self.dim() > 0 && self.size(dim) % 2 == 0);
  Tensor result = empty(self.sizes(), self.options());
  const std::vector<Tensor> halves = self.tensor_split(2, dim), results = result.tensor_split(2, dim);
  map_floats(results[0], {grad, halves[1]}, ops::glu);
  map_floats(results[1], {grad, halves[0], halves[1]}, ops::glu_gate_backward);
  return result;
}

ANYGPU_OPERATORS {
  implement("relu", native::relu);
  implement("relu_", native::relu_);
  pointwise<structured_threshold>(kSigned, ops::threshold);
  pointwise<structured_threshold_backward>(kSigned, ops::threshold_backward);
  pointwise<structured_leaky_relu>(kFloat, ops::leaky_relu);
  pointwise<structured_leaky_relu_backward>(kFloat, ops::leaky_relu_backward);
  implement("_prelu_kernel",
            [](T self, T weight) { return map_floats({}, {self, weight}, ops::leaky_relu); });
  implement("_prelu_kernel_backward", [](T grad, T self, T weight) {
    return std::tuple(map_floats({}, {grad, self, weight}, ops::prelu_backward),
                      map_floats({}, {grad, self, weight}, ops::prelu_slope_backward));
  });
  pointwise<structured_elu>(kFloat, ops::elu);
  structured<structured_elu_backward>(
      [](const Iter& iter, T, S alpha, S scale, S input_scale, bool is_result, T) {
        const ScalarType dtype = iter.common_dtype();
        pointwise(iter, kFloat, is_result ? ops::elu_backward<true> : ops::elu_backward<false>,
                  {math_scalar(alpha, dtype), math_scalar(scale, dtype), math_scalar(input_scale, dtype)});
      });
  structured<structured_gelu>([](const Iter& iter, T, std::string_view approximate) {
    gelu(iter, approximate, {ops::gelu, ops::rough_gelu, ops::tanh_gelu, ops::rough_tanh_gelu});
  });
  structured<structured_gelu_backward>([](const Iter& iter, T, T, std::string_view approximate) {
    gelu(iter, approximate,
         {ops::gelu_backward, ops::rough_gelu_backward, ops::tanh_gelu_backward,
          ops::rough_tanh_gelu_backward});
  });
  pointwise<structured_silu>(kFloating, ops::silu, ops::rough_silu);
  pointwise<structured_silu_backward>(kFloating, ops::silu_backward, ops::rough_silu_backward);
  pointwise<structured_mish>(kFloat, ops::mish);
  implement("mish_backward", [](T grad, T self) { return map_floats({}, {grad, self}, ops::mish_backward); });
  pointwise<structured_softplus>(kFloat, ops::softplus);
  pointwise<structured_softplus_backward>(kFloat, ops::softplus_backward);
  pointwise<structured_sigmoid_backward>(kFloating, ops::sigmoid_backward);
  pointwise<structured_tanh_backward>(kFloating, ops::tanh_backward);
  // The meta function's iterator borrows halves that are gone by now.
  structured<structured_glu>(
      [](auto& op, T self, int64_t dim) { map_floats(op.out(), self.tensor_split(2, dim), ops::glu); });
  implement("glu_backward", glu_backward);
  implement_with_out("log_sigmoid_forward", [](T self) {
    return std::tuple(map_floats(empty(self.sizes(), self.options()), {self}, ops::log_sigmoid),
                      empty({0}, self.options()));
  });
  implement("log_sigmoid_backward",
            [](T grad, T self, T) { return map_floats({}, {grad, self}, ops::log_sigmoid_backward); });

  pointwise<structured_hardsigmoid>(kFloat, ops::hardsigmoid);
  pointwise<structured_hardsigmoid_backward>(kFloat, ops::hardsigmoid_backward);
  implement_with_out("hardswish", [](T self) { return map_floats({}, {self}, ops::hardswish); });
  implement("hardswish_",
            [](Tensor& self) -> Tensor& { return map_floats(self, {self}, ops::hardswish), self; });
  implement("hardswish_backward",
            [](T grad, T self) { return map_floats({}, {grad, self}, ops::hardswish_backward); });
  implement("hardtanh", native::hardtanh);
  implement("hardtanh_", native::hardtanh_);
  implement("hardtanh.out", native::hardtanh_out);
  implement("hardtanh_backward", [](T grad, T self, S lowest, S highest) {
    return map_floats({}, {grad, self}, ops::hardtanh_backward,
                      {math_scalar(lowest, self.scalar_type()), math_scalar(highest, self.scalar_type())});
  });
  const auto backward = [](const Iter& iter, T, T, S bound) { shrink(iter, ops::shrink_backward, bound); };
  structured<structured_hardshrink>(
      [](const Iter& iter, T, S bound) { shrink(iter, ops::hardshrink, bound); });
  structured<structured_hardshrink_backward>(backward);
  pointwise<structured_softshrink>(kFloat, ops::softshrink);
  structured<structured_softshrink_backward>(backward);
}

}  // namespace
}  // namespace anygpu::backend::activation
