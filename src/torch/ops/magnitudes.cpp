#include <ATen/ops/_resize_output_native.h>
#include <ATen/ops/_weight_norm_differentiable_backward_native.h>
#include <ATen/ops/linalg_vector_norm_meta.h>
#include <ATen/ops/norm_except_dim.h>
#include <ATen/ops/norm_meta.h>
#include <ATen/ops/renorm_meta.h>

#include "kernels/rows.h"
#include "math/arithmetic.h"
#include "math/exponential.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

// Reductions that measure size and spread: vector norms, variance and standard deviation.
namespace anygpu::backend {
namespace {

using namespace at::meta;
using Kind = Reducer::Kind;
using OptionalDims = at::OptionalIntArrayRef;

// An absent origin is a literal.
Value relative(Value x, Value origin) { return origin.is_literal() ? x : x - origin; }
Value squared_length(Value x) { return is_complex(x.type()) ? real(x) * real(x) + imag(x) * imag(x) : x * x; }

// Two passes, since one loses precision when the mean is large.
std::tuple<Tensor, Tensor> variance(const Tensor& self, OptionalDims dims,
                                    const std::optional<Scalar>& correction, bool keepdim, bool root,
                                    Tensor out = {}) {
  const ScalarType dtype = self.scalar_type(), real_dtype = c10::toRealValueType(dtype);
  expect(is_in(kFloating, dtype) && (!out.defined() || out.scalar_type() == real_dtype));
  const AxisSet axes = axes_of(self, dims);
  const at::DimVector shape = reduced_shape(self, axes, keepdim);
  const auto count = static_cast<double>(count_along(self, axes));
  const double freedom = std::max(0.0, count - correction.value_or(1).toDouble());
  if (freedom == 0) {
    TORCH_WARN(root ? "std" : "var", "(): degrees of freedom is <= 0.");
  }
  if (!out.defined()) out = empty(shape, self.options().dtype(real_dtype));
  at::native::resize_output(out, shape);
  const Tensor average = empty(shape, self.options());
  const Type type = math_type(dtype);
  const RowProgram::Stage centre = {
      [](Value x) { return x; },
      {Kind::Sum, type},
      [](Value, Value n, Value, Value, Value total) { return divide_parts(total, n); }};
  // The deviations' own sum corrects for the rounding of the mean.
  const auto deviations = [](Value x, Value, Value, Value, Value average) {
    return Values{convert(squared_length(x - average), x.type()), x - average};
  };
  const auto finish = [](Value, Value n, Value divisor, const Argument& take_root, Value, Value squares,
                         Value drift) {
    const Value correction = select(math::is_finite(squares), squared_length(drift) / n, 0);
    const Value result =
        math::divide(math::maximum(real(squares) - select(n > 0, correction, 0), 0), divisor);
    return Values{take_root.option != 0 ? math::sqrt(result) : result, drift};
  };
  run_rows(queue_of(self), {.shape = to_dims(self.sizes()),
                            .axes = axes,
                            .operands = {element(self), math_scalar(count, real_dtype),
                                         math_scalar(freedom, real_dtype), Operand::option(root ? 1 : 0)},
                            .stages = {centre, {deviations, {Kind::Sum, type, 2}, finish}},
                            .statistics = {{0, spread(output_of(average), axes, self.dim())},
                                           {1, spread(output_of(out), axes, self.dim())}}});
  return {out, average};
}

template <bool root>
void add_variance(const std::string& name) {
  using Correction = const std::optional<Scalar>&;
  implement(name + ".correction",
            [](const Tensor& self, OptionalDims dims, Correction correction, bool keepdim) {
              return std::get<0>(variance(self, dims, correction, keepdim, root));
            });
  implement(name + ".correction_out",
            [](const Tensor& self, OptionalDims dims, Correction correction, bool keepdim,
               Tensor& out) -> Tensor& { return variance(self, dims, correction, keepdim, root, out), out; });
  implement(name + "_mean.correction",
            [](const Tensor& self, OptionalDims dims, Correction correction, bool keepdim) {
              return variance(self, dims, correction, keepdim, root);
            });
}

// Scales down the slices along `dim` whose norm is over the limit.
void renorm(const Tensor& out, const Tensor& self, double order, int64_t dim, const Scalar& limit) {
  const AxisSet others = ~axes_of(self, dim);
  const ScalarType dtype = c10::toRealValueType(self.scalar_type());
  const Tensor norms = empty(reduced_shape(self, others, true), self.options().dtype(math_dtype(dtype)));
  norm_into(norms, self, order, others);
  const auto limited = [](Value x, Value norm, Value most) {
    return x * select(math::less(most, norm), math::divide(most, norm + 1e-7), 1);
  };
  map_into(out, limited, {element(self), element(norms), math_scalar(limit, dtype)});
}

std::tuple<Tensor, Tensor> weight_norm(const Tensor& direction, const Tensor& gain, int64_t dim) {
  const Tensor norms = at::norm_except_dim(direction.to(math_dtype(direction.scalar_type())), 2, dim);
  return {direction.mul(gain.div(norms)).to(direction.scalar_type()), norms};
}

}  // namespace

void norm_into(const Tensor& out, const Tensor& self, double order, AxisSet axes, const Tensor& origin) {
  const ScalarType real_dtype = out.scalar_type(),
                   dtype = self.is_complex() ? c10::toComplexType(real_dtype) : real_dtype;
  expect(is_in(kFloat, real_dtype) && is_in(kFloating, self.scalar_type()) &&
         (count_along(self, axes) > 0 || order >= 0));
  const auto fold = [&](Kind kind, Function function, Expression finish = {}) {
    const Operand from = origin.defined() ? element(origin) : Operand::option(0);
    reduce_into(out, self, axes,
                {function, {element(self, self.dim(), dtype), from, math_scalar(order, real_dtype)}},
                {kind, math_type(real_dtype)}, std::move(finish));
  };
  const auto length = [](Value x, Value from) { return math::abs(relative(x, from)); };
  if (order == 0)
    return fold(Kind::Sum, [](Value x, Value from, Value p) {
      return convert(!math::is_zero(relative(x, from)), p.type());
    });
  if (order == 1 || count_along(self, axes) == 1) return fold(Kind::Sum, length);
  if (order == 2)
    return fold(Kind::Sum, [](Value x, Value from) { return squared_length(relative(x, from)); },
                {math::sqrt, {}});
  if (std::isinf(order) && self.numel() > 0) return fold(order > 0 ? Kind::Max : Kind::Min, length);
  if (std::isinf(order)) return fold(Kind::Sum, length);
  fold(Kind::Sum, [](Value x, Value from, Value p) { return math::pow(math::abs(relative(x, from)), p); },
       {[](Value inverse, Value total) { return math::pow(total, inverse); },
        {math_scalar(1 / order, real_dtype)}});
}

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using Dtype = std::optional<ScalarType>;
  add_variance<false>("var");
  add_variance<true>("std");
  structured<structured_linalg_vector_norm>(
      "linalg_vector_norm", [](auto& op, T self, const Scalar& order, OptionalDims dims, bool, Dtype) {
        norm_into(op.out(), self, order.toDouble(), axes_of(self, dims));
      });
  structured<structured_norm_ScalarOpt_dim>(
      "norm.ScalarOpt_dim", [](auto& op, T self, at::OptionalScalarRef order, IntArrayRef dims, bool) {
        norm_into(op.out(), self, order ? order.get().toDouble() : 2, axes_of(self, dims));
      });
  structured<structured_norm_ScalarOpt_dim_dtype>(
      {"norm.ScalarOpt_dim_dtype", "dtype_out"},
      [](auto& op, T self, at::OptionalScalarRef order, IntArrayRef dims, bool, ScalarType) {
        norm_into(op.out(), self, order ? order.get().toDouble() : 2, axes_of(self, dims));
      });
  structured<structured_renorm>("renorm",
                                [](auto& op, T self, const Scalar& order, int64_t dim, const Scalar& limit) {
                                  renorm(op.out(), self, order.toDouble(), dim, limit);
                                });
  implement("_weight_norm_interface", weight_norm);
  implement("_weight_norm_interface_backward", at::native::_weight_norm_differentiable_backward);
}

}  // namespace anygpu::backend
