#include <ATen/native/BinaryOps.h>
#include <ATen/native/TensorCompare.h>
#include <ATen/ops/clamp_max_meta.h>
#include <ATen/ops/clamp_meta.h>
#include <ATen/ops/clamp_min_meta.h>
#include <ATen/ops/eq_meta.h>
#include <ATen/ops/fmax_meta.h>
#include <ATen/ops/fmin_meta.h>
#include <ATen/ops/ge_meta.h>
#include <ATen/ops/gt_meta.h>
#include <ATen/ops/heaviside_meta.h>
#include <ATen/ops/le_meta.h>
#include <ATen/ops/logical_and_native.h>
#include <ATen/ops/logical_or_native.h>
#include <ATen/ops/logical_xor_native.h>
#include <ATen/ops/lt_meta.h>
#include <ATen/ops/maximum_meta.h>
#include <ATen/ops/minimum_meta.h>
#include <ATen/ops/ne_meta.h>
#include <ATen/ops/where_native.h>

#include "math/bits.h"
#include "torch/registry.h"

// Operators that compare elements, or choose between them.
namespace anygpu::backend {
namespace {

using namespace at::meta;
using Iter = at::TensorIteratorBase;

Value not_equal(Value a, Value b) { return !math::equal(a, b); }
Value greater(Value a, Value b) { return math::less(b, a); }
Value greater_equal(Value a, Value b) { return math::less_equal(b, a); }
Value truth(Value x) { return !math::is_zero(x); }
Value clamp(Value x, Value lowest, Value highest) { return math::minimum(math::maximum(x, lowest), highest); }

// The scalar is already among the iterator's inputs.
template <class Meta, Value (*function)(Value, Value), Types types>
void compare_with_scalar(const char* name) {
  structured<Meta>(name,
                   [](const Iter& iter, const Tensor&, const Scalar&) { pointwise(iter, types, function); });
}

void clamp_by_scalars(const Iter& iter, at::OptionalScalarRef lowest, at::OptionalScalarRef highest) {
  const auto limit = [&](at::OptionalScalarRef value) { return scalar(value.get(), iter.common_dtype()); };
  if (lowest && highest) return pointwise(iter, kSigned, clamp, {limit(lowest), limit(highest)});
  pointwise(iter, kSigned, lowest ? math::maximum : math::minimum, {limit(lowest ? lowest : highest)});
}

void where(at::TensorIterator& iter) {
  const Iteration iteration(iter);
  const Operands operands = {iteration.input(0, at::kBool), iteration.input(1, iter.dtype()),
                             iteration.input(2, iter.dtype())};
  iteration.store(lang::select, operands);
}

Tensor& masked_fill(Tensor& self, const Tensor& mask, const Operand& value) {
  expect(mask.scalar_type() == at::kBool && at::is_expandable_to(mask.sizes(), self.sizes()));
  at::assert_no_partial_overlap(self, mask);
  map_into(self, lang::select, {element(mask, self.dim()), value, element(self)});
  return self;
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  pointwise<structured_eq_Tensor>("eq.Tensor", kAll, math::equal);
  pointwise<structured_ne_Tensor>("ne.Tensor", kAll, not_equal);
  pointwise<structured_lt_Tensor>("lt.Tensor", kReal, math::less);
  pointwise<structured_le_Tensor>("le.Tensor", kReal, math::less_equal);
  pointwise<structured_gt_Tensor>("gt.Tensor", kReal, greater);
  pointwise<structured_ge_Tensor>("ge.Tensor", kReal, greater_equal);
  compare_with_scalar<structured_eq_Scalar, math::equal, kAll>("eq.Scalar");
  compare_with_scalar<structured_ne_Scalar, not_equal, kAll>("ne.Scalar");
  compare_with_scalar<structured_lt_Scalar, math::less, kReal>("lt.Scalar");
  compare_with_scalar<structured_le_Scalar, math::less_equal, kReal>("le.Scalar");
  compare_with_scalar<structured_gt_Scalar, greater, kReal>("gt.Scalar");
  compare_with_scalar<structured_ge_Scalar, greater_equal, kReal>("ge.Scalar");
  implement("equal", [](T self, T other) {
    return self.sizes() == other.sizes() && self.eq(other).all().item<bool>();
  });

  implement_stub(at::native::logical_and_stub, [](at::TensorIterator& iter) {
    pointwise(iter, kAll, [](Value a, Value b) { return truth(a) && truth(b); });
  });
  implement_stub(at::native::logical_or_stub, [](at::TensorIterator& iter) {
    pointwise(iter, kAll, [](Value a, Value b) { return truth(a) || truth(b); });
  });
  implement_stub(at::native::logical_xor_stub, [](at::TensorIterator& iter) {
    pointwise(iter, kAll, [](Value a, Value b) { return truth(a) ^ truth(b); });
  });
  implement("logical_and.out", at::native::logical_and_out);
  implement("logical_or.out", at::native::logical_or_out);
  implement("logical_xor.out", at::native::logical_xor_out);

  pointwise<structured_maximum>("maximum", kReal, math::maximum);
  pointwise<structured_minimum>("minimum", kReal, math::minimum);
  pointwise<structured_fmax>(
      "fmax", kReal, [](Value a, Value b) { return select(math::less(a, b) || math::is_nan(a), b, a); });
  pointwise<structured_fmin>(
      "fmin", kReal, [](Value a, Value b) { return select(math::less(b, a) || math::is_nan(a), b, a); });
  pointwise<structured_heaviside>("heaviside", kReal, [](Value x, Value at_zero) {
    return select(math::is_zero(x), at_zero, convert(math::less(0, x), x.type()));
  });
  structured<structured_clamp>(
      "clamp", [](const Iter& iter, T, at::OptionalScalarRef lowest, at::OptionalScalarRef highest) {
        clamp_by_scalars(iter, lowest, highest);
      });
  structured<structured_clamp_min>(
      "clamp_min", [](const Iter& iter, T, const Scalar& lowest) { clamp_by_scalars(iter, lowest, {}); });
  structured<structured_clamp_max>(
      "clamp_max", [](const Iter& iter, T, const Scalar& highest) { clamp_by_scalars(iter, {}, highest); });
  pointwise<structured_clamp_min_Tensor>("clamp_min.Tensor", kReal, math::maximum);
  pointwise<structured_clamp_max_Tensor>("clamp_max.Tensor", kReal, math::minimum);
  structured<structured_clamp_Tensor>(
      "clamp.Tensor", [](const Iter& iter, T, at::OptionalTensorRef lowest, at::OptionalTensorRef highest) {
        lowest&& highest ? pointwise(iter, kSigned, clamp)
                         : pointwise(iter, kReal, lowest ? math::maximum : math::minimum);
      });

  implement_stub(at::native::where_kernel, where);
  implement("where.self",
            [](T condition, T self, T other) { return at::native::where(condition, self, other); });
  implement("where.self_out", at::native::where_self_out);
  implement("masked_fill_.Scalar", [](Tensor& self, T mask, const Scalar& value) -> Tensor& {
    return masked_fill(self, mask, scalar(value, self.scalar_type()));
  });
  implement("masked_fill_.Tensor", [](Tensor& self, T mask, T value) -> Tensor& {
    expect(value.dim() == 0);
    // Only the host can tell whether a value of another dtype fits.
    if (!at::canCast(value.scalar_type(), self.scalar_type())) return self.masked_fill_(mask, value.item());
    return masked_fill(
        self, mask, element(self.is_alias_of(value) ? value.clone() : value, self.dim(), self.scalar_type()));
  });
  implement("_assert_async", [](T condition) {
    assert_on_device(condition, "Expected Tensor with single nonzero value, but got zero");
  });
  implement("_assert_async.msg",
            [](T condition, std::string_view message) { assert_on_device(condition, std::string(message)); });
}

}  // namespace anygpu::backend
