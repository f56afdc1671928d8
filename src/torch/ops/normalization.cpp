#include "torch/ops/normalization.h"

#include <ATen/native/layer_norm.h>

#include "math/arithmetic.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

namespace anygpu::backend {

ScalarType statistics_dtype(const Tensor& input, at::TensorList parameters) {
  std::optional<ScalarType> dtype;
  for (const Tensor& parameter : parameters) {
    if (!parameter.defined()) continue;
    expect(!dtype || dtype == parameter.scalar_type());
    dtype = parameter.scalar_type();
  }
  const ScalarType found = dtype.value_or(input.scalar_type());
  expect(is_in(kFloat, input.scalar_type()) &&
         (found == input.scalar_type() || found == math_dtype(input.scalar_type())));
  return found;
}

Operand element_or(const Tensor& parameter, double absent, const Tensor& input) {
  return parameter.defined() ? element(parameter, input.dim()) : math_scalar(absent, input.scalar_type());
}

RowProgram normalizing_program(const Tensor& input, AxisSet axes, const Tensor& weight, const Tensor& bias,
                               double epsilon, const Tensor& out, const Tensor& mean,
                               const Tensor& inverse_deviation) {
  const ScalarType dtype = input.scalar_type();
  const Reducer sum = {.type = math_type(dtype)};
  const RowProgram::Stage centre = {
      [](Value x) { return x; }, sum,
      [](Value, Value, Value, Value count, Value, Value total) { return math::divide(total, count); }};
  const RowProgram::Stage deviation = {
      [](Value x, Value, Value, Value, Value, Value average) { return (x - average) * (x - average); }, sum,
      [](Value, Value, Value, Value count, Value eps, Value, Value squares) {
        return math::rsqrt(math::divide(squares, count) + eps);
      }};
  return {to_dims(input.sizes()),
          axes,
          {element(input), element_or(weight, 1, input), element_or(bias, 0, input),
           math_scalar(count_along(input, axes), dtype), math_scalar(epsilon, dtype)},
          {centre, deviation},
          [](Value x, Value gain, Value shift, Value, Value, Value average, Value inverse) {
            return fma((x - average) * inverse, gain, shift);
          },
          {output_of(out)},
          {{0, spread(output_of(mean), axes, input.dim())},
           {1, spread(output_of(inverse_deviation), axes, input.dim())}}};
}

namespace {

Operands saved_operands(const Normalized& saved) {
  const size_t rank = saved.input.dim();
  return {element(saved.input), element(saved.grad), element(saved.mean, rank),
          element(saved.inverse_deviation, rank)};
}

}  // namespace

void input_gradient(const Normalized& saved, AxisSet axes, const Tensor& out) {
  const ScalarType dtype = saved.input.scalar_type();
  Operands operands = saved_operands(saved);
  operands.push_back(element_or(saved.weight, 1, saved.input));
  operands.push_back(math_scalar(1 / static_cast<double>(count_along(saved.input, axes)), dtype));
  const auto terms = [](Value x, Value grad, Value mean, Value inverse, Value weight) {
    return Values{grad * weight, grad * weight * ((x - mean) * inverse)};
  };
  const auto averages = [](Value, Value, Value, Value, Value, Value share, Value plain, Value weighted) {
    return Values{plain * share, weighted * share};
  };
  const auto gradient = [](Value x, Value grad, Value mean, Value inverse, Value weight, Value, Value plain,
                           Value weighted) {
    return (grad * weight - plain - (x - mean) * inverse * weighted) * inverse;
  };
  run_rows(queue_of(out), {to_dims(out.sizes()),
                           axes,
                           operands,
                           {{terms, {.type = math_type(dtype), .count = 2}, averages}},
                           gradient,
                           {output_of(out)}});
}

void parameter_gradients(const Normalized& saved, AxisSet axes, const Tensor& of_weight,
                         const Tensor& of_bias) {
  const auto terms = [](Value x, Value grad, Value mean, Value inverse) {
    return Values{grad * ((x - mean) * inverse), grad};
  };
  reduce_into({of_weight, of_bias}, saved.input, axes, {terms, saved_operands(saved)},
              {.type = math_type(saved.input.scalar_type()), .count = 2});
}

namespace {

using Optional = const std::optional<Tensor>&;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

AxisSet last_axes(const Tensor& input, IntArrayRef shape) { return kAllAxes << (input.dim() - shape.size()); }

Triple layer_norm(const Tensor& input, IntArrayRef shape, Optional weight, Optional bias, double epsilon) {
  const auto [rows, length] = at::native::_check_layer_norm_inputs(input, shape, given(weight), given(bias));
  expect(length > 0 || rows == 0);
  const AxisSet axes = last_axes(input, shape);
  const at::TensorOptions options =
      input.options().dtype(statistics_dtype(input, {given(weight), given(bias)}));
  const Tensor out = empty(input.sizes(), input.options()),
               mean = empty(reduced_shape(input, axes, true), options),
               inverse = empty(mean.sizes(), options);
  run_rows(queue_of(input),
           normalizing_program(input, axes, given(weight), given(bias), epsilon, out, mean, inverse));
  return {out, mean, inverse};
}

Triple layer_norm_backward(const Tensor& grad, const Tensor& input, IntArrayRef shape, const Tensor& mean,
                           const Tensor& inverse, Optional weight, Optional bias,
                           std::array<bool, 3> wanted) {
  at::native::_check_layer_norm_inputs(input, shape, given(weight), given(bias));
  expect(grad.sizes() == input.sizes() && grad.dtype() == input.dtype());
  const AxisSet axes = last_axes(input, shape);
  const at::DimVector rows = reduced_shape(input, axes, true);
  const Normalized saved = {grad, input, mean.reshape(rows), inverse.reshape(rows), given(weight)};
  const at::TensorOptions options =
      input.options().dtype(statistics_dtype(input, {given(weight), given(bias)}));
  Tensor of_input, of_weight, of_bias;
  if (wanted[0]) input_gradient(saved, axes, of_input = empty(input.sizes(), input.options()));
  if (wanted[1] || wanted[2])
    parameter_gradients(saved, ~axes, of_weight = empty(shape, options), of_bias = empty(shape, options));
  return {of_input, wanted[1] ? of_weight : Tensor(), wanted[2] ? of_bias : Tensor()};
}

}  // namespace

ANYGPU_OPERATORS {
  implement("native_layer_norm", layer_norm);
  implement("native_layer_norm_backward", layer_norm_backward);
}

}  // namespace anygpu::backend
