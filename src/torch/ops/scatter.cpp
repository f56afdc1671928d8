#include <ATen/Dispatch.h>
#include <ATen/native/ReductionType.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/index_add_meta.h>
#include <ATen/ops/index_copy_meta.h>
#include <ATen/ops/index_reduce_meta.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scatter_add_meta.h>
#include <ATen/ops/scatter_meta.h>
#include <ATen/ops/scatter_reduce_meta.h>

#include "torch/ops/lookup.h"
#include "torch/registry.h"

// Writing along one axis, at places that come from data.
namespace anygpu::backend {
namespace {

using namespace at::meta;
using Combine = Lookup::Combine;
using at::native::ReductionType;

// The result of a scatter starts as a copy of `self`.
Tensor starting_from(const Tensor& out, const Tensor& self) {
  return at_least_1d(out.is_same(self) ? out : out.copy_(self));
}

// An index for each element.
struct ByElement {
  void operator()(const Tensor& table, const Operand& values, Combine combine) const {
    if (index.numel() == 0) return;
    const Tensor indices = at_least_1d(index);
    Lookup(op, table, at::maybe_wrap_dim(dim, table.dim()), indices, element(indices))
        .scatter(values, combine);
  }

  const char* op;
  int64_t dim;
  const Tensor& index;
};

// An index for each slice of `source`.
struct BySlice {
  void operator()(const Tensor& table, const Operand& values, Combine combine) const {
    const Tensor slices = at_least_1d(source);
    const int64_t axis = at::maybe_wrap_dim(dim, table.dim());
    Lookup(op, table, axis, slices, along_axis(index, slices.dim(), axis)).scatter(values, combine);
  }

  const char* op;
  int64_t dim;
  const Tensor &index, &source;
};

Operand elements(const Tensor& source) { return element(at_least_1d(source)); }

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
  return AT_DISPATCH_ALL_TYPES_AND3(at::kBool, at::kHalf, at::kBFloat16, dtype, "scatter_reduce",
                                    [&]() -> Scalar {
                                      using Limits = std::numeric_limits<scalar_t>;
                                      if (Limits::has_infinity)
                                        return combine == Combine::Max ? -INFINITY : INFINITY;
                                      return combine == Combine::Max ? Limits::lowest() : Limits::max();
                                    });
}

void scatter_reduce(const auto& scatter, const Tensor& table, const Tensor& source, std::string_view name,
                    bool includes_self) {
  const ReductionType type = at::native::get_reduction_enum(name);
  const Combine combine = combination(type);
  const ScalarType dtype = table.scalar_type();
  expect(is_in(combine >= Combine::Max ? kReal : kAll, dtype) &&
         (type != ReductionType::MEAN || dtype != at::kBool));
  if (!includes_self) scatter(table, scalar(neutral(combine, dtype), dtype), Combine::Assign);
  scatter(table, elements(source), combine);
  if (type != ReductionType::MEAN) return;
  const Tensor counts = at::full_like(table, includes_self ? 1 : 0, at::kInt);
  scatter(counts, scalar(1, at::kInt), Combine::Add);
  table.div_(counts.clamp_min_(1),
             is_in(kFloating, dtype) ? std::nullopt : std::optional<std::string_view>("floor"));
}

Combine old_combination(std::string_view name) {
  return combination(at::native::get_operator_enum(name, false));
}

Tensor& index_fill(Tensor& self, int64_t dim, const Tensor& index, const Scalar& value) {
  expect(index.dim() <= 1 && index.scalar_type() == at::kLong && (self.is_complex() || !value.isComplex()));
  at::assert_no_overlap(self, index);
  const Tensor table = at_least_1d(self);
  const int64_t axis = at::maybe_wrap_dim(dim, table.dim());
  Dims shape = to_dims(table.sizes());
  shape[axis] = index.numel();
  Lookup("index_fill", table, shape, strides_without(table, axis))
      .by(along_axis(index, table.dim(), axis), axis, table.size(axis), table.stride(axis), true)
      .scatter(scalar(value, self.scalar_type()), Combine::Assign);
  return self;
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using S = const Scalar&;
  using Name = std::string_view;
  structured<structured_scatter_src>("scatter.src", [](auto& op, T self, int64_t dim, T index, T source) {
    ByElement{"scatter", dim, index}(starting_from(op.out(), self), elements(source), Combine::Assign);
  });
  structured<structured_scatter_value>("scatter.value", [](auto& op, T self, int64_t dim, T index, S value) {
    ByElement{"scatter", dim, index}(starting_from(op.out(), self), scalar(value, self.scalar_type()),
                                     Combine::Assign);
  });
  structured<structured_scatter_reduce>("scatter.reduce", [](auto& op, T self, int64_t dim, T index, T source,
                                                             Name name) {
    ByElement{"scatter", dim, index}(starting_from(op.out(), self), elements(source), old_combination(name));
  });
  structured<structured_scatter_value_reduce>(
      "scatter.value_reduce", [](auto& op, T self, int64_t dim, T index, S value, Name name) {
        ByElement{"scatter", dim, index}(starting_from(op.out(), self), scalar(value, self.scalar_type()),
                                         old_combination(name));
      });
  structured<structured_scatter_add>("scatter_add", [](auto& op, T self, int64_t dim, T index, T source) {
    ByElement{"scatter_add", dim, index}(starting_from(op.out(), self), elements(source), Combine::Add);
  });
  structured<structured_scatter_reduce_two>(
      "scatter_reduce.two",
      [](auto& op, T self, int64_t dim, T index, T source, Name name, bool includes_self) {
        scatter_reduce(ByElement{"scatter_reduce", dim, index}, starting_from(op.out(), self), source, name,
                       includes_self);
      });

  structured<structured_index_add>("index_add", [](auto& op, T self, int64_t dim, T index, T source,
                                                   S alpha) {
    const Tensor scaled =
        alpha.equal(1) ? source : source.mul(at::scalar_tensor(alpha, source.scalar_type()));
    BySlice{"index_add", dim, index, source}(starting_from(op.out(), self), elements(scaled), Combine::Add);
  });
  structured<structured_index_copy>("index_copy", [](auto& op, T self, int64_t dim, T index, T source) {
    BySlice{"index_copy", dim, index, source}(starting_from(op.out(), self), elements(source),
                                              Combine::Assign);
  });
  structured<structured_index_reduce>(
      "index_reduce", [](auto& op, T self, int64_t dim, T index, T source, Name name, bool includes_self) {
        scatter_reduce(BySlice{"index_reduce", dim, index, source}, starting_from(op.out(), self), source,
                       name, includes_self);
      });
  implement("index_fill_.int_Scalar", index_fill);
  implement("index_fill_.int_Tensor", [](Tensor& self, int64_t dim, T index, T value) -> Tensor& {
    expect(value.dim() == 0);
    return index_fill(self, dim, index, value.item());
  });
}

}  // namespace anygpu::backend
