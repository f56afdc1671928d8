#include <ATen/native/ReductionType.h>

#include "ops/lookup.h"
#include "torch/registry.h"

// Writing along one axis, at places that come from data.
namespace anygpu::backend::scatter {
namespace {

using native::ReductionType;
using ops::Combine;
using ops::Lookup;

// The result of a scatter starts as a copy of `self`.
Tensor starting_from(T out, T self) { return at_least_1d(out.is_same(self) ? out : out.copy_(self)); }

// An index for each element.
struct ByElement {
  void operator()(T table, const Operand& values, Combine combine) const {
    if (index.numel() == 0) return;
    const Tensor indices = at_least_1d(index);
    Lookup(op, Output(table), at::maybe_wrap_dim(dim, table.dim()), to_dims(indices.sizes()),
           element(indices, indices.dim()))
        .scatter(values, combine);
  }

  const char* op;
  int64_t dim;
  T index;
};

// An index for each slice of `source`.
struct BySlice {
  void operator()(T table, const Operand& values, Combine combine) const {
    const Tensor slices = at_least_1d(source);
    const int64_t axis = at::maybe_wrap_dim(dim, table.dim());
    Lookup(op, Output(table), axis, to_dims(slices.sizes()), Array(index).along(slices.dim(), axis))
        .scatter(values, combine);
  }

  const char* op;
  int64_t dim;
  const Tensor &index, &source;
};

Operand elements(T source) { return element(at_least_1d(source), std::max<int64_t>(source.dim(), 1)); }

Combine combination(ReductionType type) {
  switch (type) {
    case ReductionType::MAX: return Combine::Max;
    case ReductionType::MIN: return Combine::Min;
    case ReductionType::PROD: return Combine::Multiply;
    default: return Combine::Add;
  }
}

Scalar neutral(Combine combine, ScalarType dtype) {
  if (combine == Combine::Add || combine == Combine::Multiply) return combine == Combine::Add ? 0 : 1;
  if (is_in(kFloat, dtype)) return combine == Combine::Max ? -INFINITY : INFINITY;
  return AT_DISPATCH_INTEGRAL_TYPES_AND(at::kBool, dtype, "scatter_reduce", [&]() -> Scalar {
    using Limits = std::numeric_limits<scalar_t>;
    return combine == Combine::Max ? Limits::lowest() : Limits::max();
  });
}

void scatter_reduce(const auto& scatter, T table, T source, std::string_view name, bool includes_self) {
  const ReductionType type = native::get_reduction_enum(name);
  const Combine combine = combination(type);
  const ScalarType dtype = table.scalar_type();
  expect_dtype(combine >= Combine::Max ? kReal : kAll | kWideUnsigned, dtype);
  expect_valid(type != ReductionType::MEAN || dtype != at::kBool);
  if (!includes_self) scatter(table, scalar(neutral(combine, dtype), dtype), Combine::Assign);
  scatter(table, elements(source), combine);
  if (type != ReductionType::MEAN) return;
  const Tensor counts = at::full_like(table, includes_self ? 1 : 0, at::kInt);
  scatter(counts, scalar(1, at::kInt), Combine::Add);
  table.div_(counts.clamp_min_(1),
             is_in(kFloating, dtype) ? std::nullopt : std::optional<std::string_view>("floor"));
}

Combine old_combination(std::string_view name) { return combination(native::get_operator_enum(name, false)); }

Tensor& index_fill(Tensor& self, int64_t dim, T index, S value) {
  expect_valid(index.dim() <= 1 && index.scalar_type() == at::kLong &&
               (self.is_complex() || !value.isComplex()));
  at::assert_no_overlap(self, index);
  const Tensor table = at_least_1d(self);
  const int64_t axis = at::maybe_wrap_dim(dim, table.dim());
  Dims shape = to_dims(table.sizes());
  shape[axis] = index.numel();
  Lookup("index_fill", Output(table), axis, shape, Array(index).along(table.dim(), axis), true)
      .scatter(scalar(value, self.scalar_type()), Combine::Assign);
  return self;
}

ANYGPU_OPERATORS {
  using Name = std::string_view;
  structured<structured_scatter_src>([](auto& op, T self, int64_t dim, T index, T source) {
    ByElement{"scatter", dim, index}(starting_from(op.out(), self), elements(source), Combine::Assign);
  });
  structured<structured_scatter_value>([](auto& op, T self, int64_t dim, T index, S value) {
    ByElement{"scatter", dim, index}(starting_from(op.out(), self), scalar(value, self.scalar_type()),
                                     Combine::Assign);
  });
  structured<structured_scatter_reduce>([](auto& op, T self, int64_t dim, T index, T source, Name name) {
    ByElement{"scatter", dim, index}(starting_from(op.out(), self), elements(source), old_combination(name));
  });
  structured<structured_scatter_value_reduce>([](auto& op, T self, int64_t dim, T index, S value, Name name) {
    ByElement{"scatter", dim, index}(starting_from(op.out(), self), scalar(value, self.scalar_type()),
                                     old_combination(name));
  });
  structured<structured_scatter_add>([](auto& op, T self, int64_t dim, T index, T source) {
    ByElement{"scatter_add", dim, index}(starting_from(op.out(), self), elements(source), Combine::Add);
  });
  structured<structured_scatter_reduce_two>(
      [](auto& op, T self, int64_t dim, T index, T source, Name name, bool includes_self) {
        scatter_reduce(ByElement{"scatter_reduce", dim, index}, starting_from(op.out(), self), source, name,
                       includes_self);
      });

  structured<structured_index_add>([](auto& op, T self, int64_t dim, T index, T source, S alpha) {
    const Tensor scaled =
        alpha.equal(1) ? source : source.mul(at::scalar_tensor(alpha, source.scalar_type()));
    BySlice{"index_add", dim, index, source}(starting_from(op.out(), self), elements(scaled), Combine::Add);
  });
  structured<structured_index_copy>([](auto& op, T self, int64_t dim, T index, T source) {
    BySlice{"index_copy", dim, index, source}(starting_from(op.out(), self), elements(source),
                                              Combine::Assign);
  });
  structured<structured_index_reduce>(
      [](auto& op, T self, int64_t dim, T index, T source, Name name, bool includes_self) {
        expect_valid(!self.is_complex());
        scatter_reduce(BySlice{"index_reduce", dim, index, source}, starting_from(op.out(), self), source,
                       name, includes_self);
      });
  implement("index_fill_.int_Scalar", index_fill);
  implement("index_fill_.int_Tensor", [](Tensor& self, int64_t dim, T index, T value) -> Tensor& {
    expect_valid(value.dim() == 0);
    return index_fill(self, dim, index, value.item());
  });
}

}  // namespace
}  // namespace anygpu::backend::scatter
