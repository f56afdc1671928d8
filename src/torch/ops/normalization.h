#pragma once

#include "kernels/rows.h"
#include "torch/operands.h"

// What layer, group and batch norm share. All their tensors are laid over the input's shape by broadcasting.
namespace anygpu::backend {

// The dtype of the saved statistics: that of the parameters, which may be float32 for a 16-bit input.
ScalarType statistics_dtype(const Tensor& input, at::TensorList parameters);
Operand element_or(const Tensor& parameter, double absent, const Tensor& input);

// Stages with the operands (x, weight, bias, count, epsilon), and the results (mean, 1 / deviation).
RowProgram normalizing_program(const Tensor& input, AxisSet axes, const Tensor& weight, const Tensor& bias,
                               double epsilon, const Tensor& out, const Tensor& mean,
                               const Tensor& inverse_deviation);

struct Normalized {
  Tensor grad, input, mean, inverse_deviation, weight;
};

// The gradient of the input, for statistics that were taken over `axes`.
void input_gradient(const Normalized& saved, AxisSet axes, const Tensor& out);
// The gradients of the weight and the bias, which are shared along `axes`.
void parameter_gradients(const Normalized& saved, AxisSet axes, const Tensor& of_weight,
                         const Tensor& of_bias);

}  // namespace anygpu::backend
