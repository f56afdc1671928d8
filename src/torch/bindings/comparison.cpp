#include <ATen/native/BinaryOps.h>
#include <ATen/native/TensorCompare.h>

#include "ops/elements.h"
#include "ops/formulas.h"
#include "torch/registry.h"

// Operators that compare elements, or choose between them.
namespace anygpu::backend::comparison {
namespace {

constexpr Types kEvery = kAll | kWideUnsigned | kFloat8;

// The scalar is already among the iterator's inputs.
template <class Meta, Value (*function)(Value, Value), Types types>
void compare_with_scalar() {
  structured<Meta>([](const Iter& iter, T, const Scalar&) { pointwise(iter, types, function); });
}

void clamp_by_scalars(const Iter& iter, at::OptionalScalarRef lowest, at::OptionalScalarRef highest) {
  const auto limit = [&](at::OptionalScalarRef value) { return scalar(value.get(), iter.common_dtype()); };
  if (lowest && highest) return pointwise(iter, kSigned, ops::clamp, {limit(lowest), limit(highest)});
  pointwise(iter, kSigned, lowest ? math::maximum : math::minimum, {limit(lowest ? lowest : highest)});
}

void where(at::TensorIterator& iter) {
  const Iteration iteration(iter);
  const Operands operands = {iteration.input(0, at::kBool), iteration.input(1, iter.dtype()),
                             iteration.input(2, iter.dtype())};
  iteration.store({lang::select, operands});
}

Tensor& masked_fill(Tensor& self, T mask, const Operand& value) {
  expect_valid(mask.scalar_type() == at::kBool && at::is_expandable_to(mask.sizes(), self.sizes()));
  at::assert_no_partial_overlap(self, mask);
  ops::masked_fill(self, mask, value);
  return self;
}

void assert_async(T condition, std::string_view message) {
  expect_valid(condition.numel() == 1);
  ops::assert_true(condition, std::string(message));
}

ANYGPU_OPERATORS {
  pointwise<structured_eq_Tensor>(kEvery, math::equal);
  pointwise<structured_ne_Tensor>(kEvery, ops::not_equal);
  pointwise<structured_lt_Tensor>(kReal, math::less);
  pointwise<structured_le_Tensor>(kReal, math::less_equal);
  pointwise<structured_gt_Tensor>(kReal, ops::greater);
  pointwise<structured_ge_Tensor>(kReal, ops::greater_equal);
  compare_with_scalar<structured_eq_Scalar, math::equal, kEvery>();
  compare_with_scalar<structured_ne_Scalar, ops::not_equal, kEvery>();
  compare_with_scalar<structured_lt_Scalar, math::less, kReal>();
  compare_with_scalar<structured_le_Scalar, math::less_equal, kReal>();
  compare_with_scalar<structured_gt_Scalar, ops::greater, kReal>();
  compare_with_scalar<structured_ge_Scalar, ops::greater_equal, kReal>();
  implement("equal", [](T self, T other) {
    return self.sizes() == other.sizes() && self.eq(other).all().item<bool>();
  });

  implement_stub(native::logical_and_stub,
                 [](at::TensorIterator& iter) { pointwise(iter, kAll, ops::logical_and); });
  implement_stub(native::logical_or_stub,
                 [](at::TensorIterator& iter) { pointwise(iter, kAll, ops::logical_or); });
  implement_stub(native::logical_xor_stub,
                 [](at::TensorIterator& iter) { pointwise(iter, kAll, ops::logical_xor); });
  implement("logical_and.out", native::logical_and_out);
  implement("logical_or.out", native::logical_or_out);
  implement("logical_xor.out", native::logical_xor_out);

  pointwise<structured_maximum>(kReal, math::maximum);
  pointwise<structured_minimum>(kReal, math::minimum);
  pointwise<structured_fmax>(kReal, ops::fmax);
  pointwise<structured_fmin>(kReal, ops::fmin);
  pointwise<structured_heaviside>(kReal, ops::heaviside);
  structured<structured_clamp>(
      [](const Iter& iter, T, at::OptionalScalarRef lowest, at::OptionalScalarRef highest) {
        clamp_by_scalars(iter, lowest, highest);
      });
  structured<structured_clamp_min>([](const Iter& iter, T, S lowest) { clamp_by_scalars(iter, lowest, {}); });
  structured<structured_clamp_max>(
      [](const Iter& iter, T, S highest) { clamp_by_scalars(iter, {}, highest); });
  pointwise<structured_clamp_min_Tensor>(kReal, math::maximum);
  pointwise<structured_clamp_max_Tensor>(kReal, math::minimum);
  structured<structured_clamp_Tensor>(
      [](const Iter& iter, T, at::OptionalTensorRef lowest, at::OptionalTensorRef highest) {
        lowest&& highest ? pointwise(iter, kSigned, ops::clamp)
                         : pointwise(iter, kReal, lowest ? math::maximum : math::minimum);
      });

  implement_stub(native::where_kernel, where);
  implement("where.self", overload<T, T, T>(native::where));
  implement("where.self_out", native::where_self_out);
  implement("masked_fill_.Scalar", [](Tensor& self, T mask, S value) -> Tensor& {
    return masked_fill(self, mask, scalar(value, self.scalar_type()));
  });
  implement("masked_fill_.Tensor", [](Tensor& self, T mask, T value) -> Tensor& {
    expect_valid(value.dim() == 0);
    // Only the host can tell whether a value of another dtype fits.
    if (!at::canCast(value.scalar_type(), self.scalar_type())) return self.masked_fill_(mask, value.item());
    return masked_fill(
        self, mask, element(self.is_alias_of(value) ? value.clone() : value, self.dim(), self.scalar_type()));
  });
  implement("_assert_async", [](T condition) {
    assert_async(condition, "Expected Tensor with single nonzero value, but got zero");
  });
  implement("_assert_async.msg", assert_async);
}

}  // namespace
}  // namespace anygpu::backend::comparison
