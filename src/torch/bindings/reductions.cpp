#include "ops/reductions.h"
#include "torch/registry.h"

namespace anygpu::backend::reductions {
namespace {

using ops::Fold;
using OptionalDims = at::OptionalIntArrayRef;
using Dtype = std::optional<ScalarType>;

Output result(T out) {
  if (out.defined()) at::assert_no_internal_overlap(out);
  return out;
}

// Sums and products cast each element to the result's dtype first.
void accumulate(T out, T self, AxisSet axes, Fold kind) {
  expect_dtype(kAll, out);
  ops::fold(result(out), self, axes, kind, to_dtype(out.scalar_type()));
}

Tensor accumulator_for(T self, AxisSet axes, bool keepdim, Dtype dtype) {
  const ScalarType widened = at::isIntegralType(self.scalar_type(), true) ? at::kLong : self.scalar_type();
  return empty(reduced_shape(self, axes, keepdim), self.options().dtype(dtype.value_or(widened)));
}

void test(T out, T self, AxisSet axes, Fold kind) { ops::fold(result(out), self, axes, kind, DType::Bool); }

template <class Whole, class Along, class AlongMany, Fold kind>
void add_test() {
  structured<Whole>([](auto& op, T self) { test(op.out(), self, kAllAxes, kind); });
  structured<Along>(
      [](auto& op, T self, int64_t dim, bool) { test(op.out(), self, axes_of(self, dim), kind); });
  structured<AlongMany>([](auto& op, T self, OptionalDims dims, bool) {
    test(op.out(), self, dims && dims->empty() ? 0 : axes_of(self, dims), kind);
  });
}

void extreme(T out, T self, AxisSet axes, Fold kind, T second = {}) {
  expect_dtype(kReal, self);
  expect_valid(self.numel() > 0 || out.numel() == 0);
  ops::fold(result(out), self, axes, kind, to_dtype(self.scalar_type()), result(second));
}

Tensor& whole_extreme(T self, Tensor& out, Fold kind) {
  expect_valid(out.dtype() == self.dtype() && self.numel() > 0);
  native::resize_output(out, {});
  extreme(out, self, kAllAxes, kind);
  return out;
}

void arg_extreme(T values, T indices, T self, std::optional<int64_t> dim, Fold kind) {
  expect_dtype(values.defined() ? kReal : kSigned, self);
  if (dim) dim = at::maybe_wrap_dim(*dim, self.dim());
  ops::arg_extreme(result(values), result(indices), self, dim, kind);
}

template <Fold kind, Fold arg_kind, class Plain, class Index, class Both>
void add_extreme(const std::string& name) {
  structured<Plain>(
      [](auto& op, T self, IntArrayRef dims, bool) { extreme(op.out(), self, axes_of(self, dims), kind); });
  structured<Index>([](auto& op, T self, std::optional<int64_t> dim, bool) {
    arg_extreme({}, op.out(), self, dim, arg_kind);
  });
  structured<Both, 2>(
      [](auto& op, T self, int64_t dim, bool) { arg_extreme(op.out(0), op.out(1), self, dim, arg_kind); });
  implement(name + ".unary_out",
            [](T self, Tensor& out) -> Tensor& { return whole_extreme(self, out, kind); });
  implement(name, [](T self) {
    Tensor out = empty({}, self.options());
    return whole_extreme(self, out, kind);
  });
}

void cumulate(T out, T self, int64_t dim, Fold kind) {
  expect_dtype(kind == Fold::LogSumExp ? kFloating : kNumber, out);
  at::assert_no_partial_overlap(out, self);
  ops::cumulate(result(out), self, at::maybe_wrap_dim(dim, self.dim()), kind);
}

template <Fold kind>
void running_extreme(T self, Tensor& values, Tensor& indices, int64_t dim) {
  expect_dtype(kReal, self);
  ops::running_extreme(values, indices, self, dim, kind);
}

// Reductions that measure size and spread: vector norms, variance and standard deviation.

std::tuple<Tensor, Tensor> variance(T self, OptionalDims dims, const std::optional<Scalar>& correction,
                                    bool keepdim, bool root, Tensor out = {}) {
  const ScalarType dtype = self.scalar_type(), real_dtype = c10::toRealValueType(dtype);
  expect_valid(is_in(kFloating, dtype) && (!out.defined() || out.scalar_type() == real_dtype));
  const AxisSet axes = axes_of(self, dims);
  const at::DimVector shape = reduced_shape(self, axes, keepdim);
  const auto count = static_cast<double>(Array(self).count_along(axes));
  const double freedom = std::max(0.0, count - correction.value_or(1).toDouble());
  if (freedom == 0) {
    TORCH_WARN(root ? "std" : "var", "(): degrees of freedom is <= 0.");
  }
  if (!out.defined()) out = empty(shape, self.options().dtype(real_dtype));
  native::resize_output(out, shape);
  const Tensor average = empty(shape, self.options());
  ops::variance(out, average, self, axes, freedom, root);
  return {out, average};
}

template <bool root>
void add_variance(const std::string& name) {
  using Correction = const std::optional<Scalar>&;
  implement(name + ".correction", [](T self, OptionalDims dims, Correction correction, bool keepdim) {
    return std::get<0>(variance(self, dims, correction, keepdim, root));
  });
  implement(name + ".correction_out",
            [](T self, OptionalDims dims, Correction correction, bool keepdim, Tensor& out) -> Tensor& {
              return variance(self, dims, correction, keepdim, root, out), out;
            });
  implement(name + "_mean.correction", [](T self, OptionalDims dims, Correction correction, bool keepdim) {
    return variance(self, dims, correction, keepdim, root);
  });
}

void norm_into(T out, T self, double order, AxisSet axes) {
  expect_dtype(kFloat, out);
  expect_dtype(kFloating, self);
  const Array input = self;
  expect_valid(input.count_along(axes) > 0 || order >= 0);
  at::assert_no_internal_overlap(out);
  ops::norm(out, input.shape, input, order, axes);
}

std::tuple<Tensor, Tensor> weight_norm(T direction, T gain, int64_t dim) {
  const Tensor norms = at::norm_except_dim(direction.to(math_dtype(direction.scalar_type())), 2, dim);
  return {direction.mul(gain.div(norms)).to(direction.scalar_type()), norms};
}

ANYGPU_OPERATORS {
  structured<structured_sum_dim_IntList>([](auto& op, T self, OptionalDims dims, bool, Dtype) {
    accumulate(op.out(), self, axes_of(self, dims), Fold::Sum);
  });
  structured<structured_mean_dim>([](auto& op, T self, OptionalDims dims, bool, Dtype) {
    expect_dtype(kFloating, op.out());
    ops::mean(result(op.out()), self, axes_of(self, dims));
  });
  structured<structured_prod_dim_int>([](auto& op, T self, int64_t dim, bool, Dtype) {
    accumulate(op.out(), self, axes_of(self, dim), Fold::Product);
  });
  implement("prod", [](T self, Dtype dtype) {
    return computed(accumulator_for(self, kAllAxes, false, dtype), accumulate, self, kAllAxes, Fold::Product);
  });
  implement_with_out("nansum", [](T self, OptionalDims dims, bool keepdim, Dtype dtype) {
    const Tensor out = accumulator_for(self, axes_of(self, dims), keepdim, dtype);
    expect_valid(self.is_complex() ? out.is_complex() : out.is_floating_point() || !self.is_floating_point());
    expect_dtype(kAll, out);
    return computed(out, ops::nansum, self, axes_of(self, dims));
  });
  implement("count_nonzero.dim_IntList", [](T self, IntArrayRef dims) { return self.ne(0).sum(dims); });
  add_test<structured_all, structured_all_dim, structured_all_dims, Fold::Product>();
  add_test<structured_any, structured_any_dim, structured_any_dims, Fold::Sum>();
  add_extreme<Fold::Max, Fold::ArgMax, structured_amax, structured_argmax, structured_max_dim>("max");
  add_extreme<Fold::Min, Fold::ArgMin, structured_amin, structured_argmin, structured_min_dim>("min");
  structured<structured_aminmax, 2>([](auto& op, T self, std::optional<int64_t> dim, bool) {
    extreme(op.out(0), self, dim ? axes_of(self, *dim) : kAllAxes, Fold::MinMax, op.out(1));
  });
  structured<structured_hash_tensor>([](auto& op, T self, IntArrayRef dims, bool, int64_t mode) {
    expect_valid(mode == 0 && is_in(kReal, self.scalar_type()) && self.numel() > 0);
    ops::hash(result(op.out()), self, axes_of(self, dims));
  });

  structured<structured_cumsum>(
      [](auto& op, T self, int64_t dim, Dtype) { cumulate(op.out(), self, dim, Fold::Sum); });
  structured<structured_cumprod>(
      [](auto& op, T self, int64_t dim, Dtype) { cumulate(op.out(), self, dim, Fold::Product); });
  implement_with_out("_logcumsumexp", [](T self, int64_t dim) {
    return computed(empty(self.sizes(), self.options()), cumulate, self, dim, Fold::LogSumExp);
  });
  implement("_cummax_helper", running_extreme<Fold::ArgMax>);
  implement("_cummin_helper", running_extreme<Fold::ArgMin>);

  add_variance<false>("var");
  add_variance<true>("std");
  structured<structured_linalg_vector_norm>([](auto& op, T self, S order, OptionalDims dims, bool, Dtype) {
    norm_into(op.out(), self, order.toDouble(), axes_of(self, dims));
  });
  const auto old_norm = [](auto& op, T self, at::OptionalScalarRef order, IntArrayRef dims, auto...) {
    norm_into(op.out(), self, order ? order.get().toDouble() : 2, axes_of(self, dims));
  };
  structured<structured_norm_ScalarOpt_dim>(old_norm);
  structured<structured_norm_ScalarOpt_dim_dtype>(old_norm);
  structured<structured_renorm>([](auto& op, T self, S order, int64_t dim, S limit) {
    expect_dtype(kFloating, self);
    ops::renorm(op.out(), self, order.toDouble(), ~axes_of(self, dim),
                math_scalar(limit, c10::toRealValueType(self.scalar_type())));
  });
  implement("_weight_norm_interface", weight_norm);
  implement("_weight_norm_interface_backward", native::_weight_norm_differentiable_backward);
}

}  // namespace
}  // namespace anygpu::backend::reductions
