#pragma once

#include "kernels/reduce.h"
#include "torch/operands.h"

namespace anygpu::backend {

// The axes that `dims` names; all of them if it is absent or empty.
AxisSet axes_of(const Tensor& self, at::OptionalIntArrayRef dims);
int64_t count_along(const Tensor& self, AxisSet axes);
// The shape that is left after reducing.
at::DimVector reduced_shape(const Tensor& self, AxisSet axes, bool keepdim);

// Folds `element`, which is laid over the shape of `self`, into `outputs`.
void reduce_into(at::TensorList outputs, const Tensor& self, AxisSet axes, Expression element,
                 Reducer reducer, Expression finish = {});

// The vector norm along `axes` of `self`, or of `self - origin` for an origin of the same shape.
void norm_into(const Tensor& out, const Tensor& self, double order, AxisSet axes, const Tensor& origin = {});

// A finish that divides by `count`.
Expression divided_by(double count, ScalarType dtype);
Value divide_parts(Value x, Value divisor);

}  // namespace anygpu::backend
