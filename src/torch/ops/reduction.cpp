#include "torch/ops/reduction.h"

#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/_resize_output_native.h>
#include <ATen/ops/all_meta.h>
#include <ATen/ops/amax_meta.h>
#include <ATen/ops/amin_meta.h>
#include <ATen/ops/aminmax_meta.h>
#include <ATen/ops/any_meta.h>
#include <ATen/ops/argmax_meta.h>
#include <ATen/ops/argmin_meta.h>
#include <ATen/ops/hash_tensor_meta.h>
#include <ATen/ops/max_meta.h>
#include <ATen/ops/mean_meta.h>
#include <ATen/ops/min_meta.h>
#include <ATen/ops/prod_meta.h>
#include <ATen/ops/sum_meta.h>

#include "math/arithmetic.h"
#include "torch/registry.h"

namespace anygpu::backend {

AxisSet axes_of(const Tensor& self, at::OptionalIntArrayRef dims) {
  return !dims || dims->empty() ? kAllAxes : at::dim_list_to_bitset(dims, self.dim()).to_ullong();
}

int64_t count_along(const Tensor& self, AxisSet axes) {
  return product(without_axes(to_dims(self.sizes()), ~axes));
}

at::DimVector reduced_shape(const Tensor& self, AxisSet axes, bool keepdim) {
  at::DimVector shape;
  for (int64_t axis = 0; axis < self.dim(); ++axis) {
    const bool reduced = (axes >> axis & 1) != 0;
    if (keepdim || !reduced) shape.push_back(reduced ? 1 : self.size(axis));
  }
  return shape;
}

void reduce_into(at::TensorList outputs, const Tensor& self, AxisSet axes, Expression element,
                 Reducer reducer, Expression finish) {
  Reduction reduction = {to_dims(self.sizes()), axes, std::move(element), reducer, std::move(finish), {}};
  for (const Tensor& output : outputs) {
    at::assert_no_internal_overlap(output);
    reduction.outputs.push_back(spread(output_of(output), axes, self.dim()));
  }
  reduce(queue_of(self), reduction);
}

Value divide_parts(Value x, Value divisor) {
  return is_complex(x.type()) ? complex(math::divide(real(x), divisor), math::divide(imag(x), divisor))
                              : math::divide(x, divisor);
}

Expression divided_by(double count, ScalarType dtype) {
  return {[](Value divisor, Value total) { return divide_parts(total, divisor); },
          {math_scalar(count, c10::toRealValueType(dtype))}};
}

namespace {

using namespace at::meta;
using Kind = Reducer::Kind;
using OptionalDims = at::OptionalIntArrayRef;

// Sums and products cast each element to the result's dtype first.
void accumulate(const Tensor& out, const Tensor& self, AxisSet axes, Kind kind, Function function = {},
                Expression finish = {}) {
  const ScalarType dtype = out.scalar_type();
  expect(is_in(kAll, dtype));
  reduce_into(out, self, axes, {function, {element(self, self.dim(), dtype)}}, {kind, math_type(dtype)},
              std::move(finish));
}

Tensor accumulator_for(const Tensor& self, AxisSet axes, bool keepdim, std::optional<ScalarType> dtype) {
  const ScalarType widened = at::isIntegralType(self.scalar_type(), true) ? at::kLong : self.scalar_type();
  return empty(reduced_shape(self, axes, keepdim), self.options().dtype(dtype.value_or(widened)));
}

void mean(const Tensor& out, const Tensor& self, AxisSet axes) {
  const ScalarType dtype = out.scalar_type();
  expect(is_in(kFloating, dtype));
  reduce_into(out, self, axes, {{}, {element(self, self.dim(), math_dtype(dtype))}},
              {Kind::Sum, math_type(dtype)}, divided_by(static_cast<double>(count_along(self, axes)), dtype));
}

void test(const Tensor& out, const Tensor& self, AxisSet axes, Kind kind) {
  reduce_into(out, self, axes, {{}, {element(self, self.dim(), at::kBool)}}, {kind, Type::Bool});
}

template <class Whole, class Along, class AlongMany, Kind kind>
void add_test(const std::string& name) {
  structured<Whole>({name.c_str(), "all_out"},
                    [](auto& op, const Tensor& self) { test(op.out(), self, kAllAxes, kind); });
  structured<Along>((name + ".dim").c_str(), [](auto& op, const Tensor& self, int64_t dim, bool) {
    test(op.out(), self, axes_of(self, dim), kind);
  });
  structured<AlongMany>((name + ".dims").c_str(), [](auto& op, const Tensor& self, OptionalDims dims, bool) {
    test(op.out(), self, dims && dims->empty() ? 0 : axes_of(self, dims), kind);
  });
}

void extreme(at::TensorList outputs, const Tensor& self, AxisSet axes, Kind kind) {
  expect(is_in(kReal, self.scalar_type()) && (self.numel() > 0 || outputs[0].numel() == 0));
  reduce_into(outputs, self, axes, {{}, {element(self)}}, {kind, math_type(self.scalar_type())});
}

Tensor& whole_extreme(const Tensor& self, Tensor& out, Kind kind) {
  expect(out.dtype() == self.dtype() && self.numel() > 0);
  at::native::resize_output(out, {});
  extreme(out, self, kAllAxes, kind);
  return out;
}

// With one output, only the index.
void arg_extreme(at::TensorList outputs, const Tensor& self, std::optional<int64_t> dim, Kind kind) {
  const bool index_only = outputs.size() == 1;
  expect(is_in(index_only ? kSigned : kReal, self.scalar_type()));
  const Operand position =
      dim ? coordinate(self.dim(), at::maybe_wrap_dim(*dim, self.dim())) : flat_position(self.sizes());
  const Function finish = index_only ? Function([](Value, Value index) { return index; }) : Function();
  reduce_into(outputs, self, dim ? axes_of(self, *dim) : kAllAxes, {{}, {element(self), position}},
              {kind, math_type(self.scalar_type())}, {finish, {}});
}

template <Kind kind, Kind arg_kind, class Plain, class Index, class Both>
void add_extreme(const std::string& name) {
  structured<Plain>(("a" + name).c_str(), [](auto& op, const Tensor& self, IntArrayRef dims, bool) {
    extreme(op.out(), self, axes_of(self, dims), kind);
  });
  structured<Index>(("arg" + name).c_str(), [](auto& op, const Tensor& self, std::optional<int64_t> dim,
                                               bool) { arg_extreme(op.out(), self, dim, arg_kind); });
  structured_pair<Both>({(name + ".dim").c_str(), ("dim_" + name).c_str()},
                        [](auto& op, const Tensor& self, int64_t dim, bool) {
                          arg_extreme(op.outputs.tensors, self, dim, arg_kind);
                        });
  implement(name + ".unary_out",
            [](const Tensor& self, Tensor& out) -> Tensor& { return whole_extreme(self, out, kind); });
  implement(name, [](const Tensor& self) {
    Tensor out = empty({}, self.options());
    return whole_extreme(self, out, kind);
  });
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using Dtype = std::optional<ScalarType>;
  structured<structured_sum_dim_IntList>({"sum.dim_IntList", "IntList_out"},
                                         [](auto& op, T self, OptionalDims dims, bool, Dtype) {
                                           accumulate(op.out(), self, axes_of(self, dims), Kind::Sum);
                                         });
  structured<structured_mean_dim>("mean.dim", [](auto& op, T self, OptionalDims dims, bool, Dtype) {
    mean(op.out(), self, axes_of(self, dims));
  });
  structured<structured_prod_dim_int>({"prod.dim_int", "int_out"},
                                      [](auto& op, T self, int64_t dim, bool, Dtype) {
                                        accumulate(op.out(), self, axes_of(self, dim), Kind::Product);
                                      });
  implement("prod", [](T self, Dtype dtype) {
    Tensor out = accumulator_for(self, kAllAxes, false, dtype);
    accumulate(out, self, kAllAxes, Kind::Product);
    return out;
  });
  implement("nansum", [](T self, OptionalDims dims, bool keepdim, Dtype dtype) {
    Tensor out = accumulator_for(self, axes_of(self, dims), keepdim, dtype);
    expect(!self.is_complex() && (out.is_floating_point() || !self.is_floating_point()));
    accumulate(out, self, axes_of(self, dims), Kind::Sum,
               [](Value x) { return select(math::is_nan(x), 0, x); });
    return out;
  });
  implement("count_nonzero.dim_IntList", [](T self, IntArrayRef dims) { return self.ne(0).sum(dims); });
  add_test<structured_all, structured_all_dim, structured_all_dims, Kind::Product>("all");
  add_test<structured_any, structured_any_dim, structured_any_dims, Kind::Sum>("any");
  add_extreme<Kind::Max, Kind::ArgMax, structured_amax, structured_argmax, structured_max_dim>("max");
  add_extreme<Kind::Min, Kind::ArgMin, structured_amin, structured_argmin, structured_min_dim>("min");
  structured_pair<structured_aminmax>("aminmax", [](auto& op, T self, std::optional<int64_t> dim, bool) {
    extreme(op.outputs.tensors, self, dim ? axes_of(self, *dim) : kAllAxes, Kind::MinMax);
  });
  implement_out("nansum.out", "nansum");
  structured<structured_hash_tensor>(
      "hash_tensor", [](auto& op, T self, IntArrayRef dims, bool, int64_t mode) {
        expect(mode == 0 && is_in(kReal, self.scalar_type()) && self.numel() > 0);
        reduce_into(op.out(), self, axes_of(self, dims),
                    {[](Value x) { return bitcast(x, Type::U64); },
                     {element(self, self.dim(), self.is_floating_point() ? at::kDouble : at::kLong)}},
                    {Kind::Xor, Type::U64});
      });
}

}  // namespace anygpu::backend
