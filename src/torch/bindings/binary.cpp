#include <ATen/native/TensorFactories.h>

#include "ops/domain.h"
#include "ops/formulas.h"
#include "torch/registry.h"

namespace anygpu::backend::binary {
namespace {

void add(const Iter& iter, S alpha, bool subtracts) {
  // The CPU multiplies by a complex 1 too, which changes signed zeros and infinities.
  if (!alpha.isBoolean() && alpha.equal(1) && !is_in(kComplex, iter.common_dtype()))
    return pointwise(iter, kAll, subtracts ? ops::sub : ops::add);
  pointwise(iter, kAll, ops::add_scaled, {scalar(subtracts ? -alpha : alpha, iter.common_dtype())});
}

// The CPU multiplies and divides 16-bit floats by a scalar that it has not rounded to 16 bits.
Operands with_exact_scalar(const Iteration& iteration) {
  const Iter& iter = iteration.iter;
  return {iteration.input(0, iter.common_dtype()),
          iteration.input(
              1, iter.input_base(1).numel() == 1 ? math_dtype(iter.common_dtype()) : iter.common_dtype())};
}

void scale(const Iter& iter, Types types, const Function& function) {
  expect_dtype(types, iter.common_dtype());
  const Iteration iteration(iter);
  iteration.run({function, with_exact_scalar(iteration)});
}

template <Value (*function)(Value, Value)>
void divide(const Iter& iter, bool exact_scalar) {
  if (!is_in(kInteger, iter.common_dtype()))
    return exact_scalar ? scale(iter, kFloat, function) : pointwise(iter, kFloat, function);
  TORCH_CHECK(iter.numel() == 0 || !iter.input(1).is_cpu() || iter.input(1).is_nonzero(),
              "ZeroDivisionError");
  const Iteration iteration(iter);
  Operands operands = iteration.inputs();
  const Check check = operands.check(queue_of(iter.output()).fault("ZeroDivisionError", false));
  iteration.run({ops::unless_by_zero<function>(check), std::move(operands)});
}

void divide_rounding(const Iter& iter, std::optional<std::string_view> mode) {
  if (!mode) return scale(iter, kFloating, math::divide);
  mode == "trunc" ? divide<math::trunc_divide>(iter, true) : divide<math::floor_divide>(iter, true);
}

// The exponents that the CPU treats apart, with their own special values.
void power_of_tensor(const Iter& iter, S exponent) {
  const ScalarType dtype = iter.common_dtype();
  if (exponent.equal(0.0) || exponent.equal(false)) return pointwise(iter, kAll, ops::one);
  if (exponent.equal(1.0) || exponent.equal(true)) return pointwise(iter, kAll, ops::same);
  if (exponent.equal(2.0)) return pointwise(iter, kNumber, ops::square);
  if (is_in(kFloating, dtype) && dtype != at::kHalf) {
    if (exponent.equal(3.0)) return pointwise(iter, kFloating, ops::cube);
    if (exponent.equal(0.5)) return pointwise(iter, kFloating, math::sqrt);
    if (exponent.equal(-0.5)) return pointwise(iter, kFloating, math::rsqrt);
    if (exponent.equal(-1.0)) return pointwise(iter, kFloating, math::reciprocal);
    if (exponent.equal(-2.0)) return pointwise(iter, kFloating, ops::inverse_square);
  }
  pointwise(iter, kNumber, math::pow, {scalar(exponent, dtype)});
}

void power_of_scalar(T out, S base, T exponent) {
  if (base.equal(1.0)) {
    out.fill_(1);
    return;
  }
  at::assert_no_internal_overlap(out);
  at::assert_no_partial_overlap(out, exponent);
  expect_dtype(kNumber, out);
  const Tensor host = native::wrapped_scalar_tensor(base);
  ops::Domain each{Output(out)};
  each.operands = {element(host, 0, out.scalar_type()), element(exponent, out.dim(), out.scalar_type())};
  each.map({Output(out)}, math::pow);
}

ANYGPU_OPERATORS {
  structured<structured_add_Tensor>([](const Iter& iter, T, T, S alpha) { add(iter, alpha, false); });
  structured<structured_sub_Tensor>([](const Iter& iter, T, T, S alpha) { add(iter, alpha, true); });
  implement("rsub.Tensor", [](T self, T other, S alpha) { return other.sub(self, alpha); });
  structured<structured_mul_Tensor>(
      [](const Iter& iter, T, T) { scale(iter, kAll | kWideUnsigned | kFloat8, ops::mul); });
  structured<structured_div_Tensor>([](const Iter& iter, T, T) { divide_rounding(iter, {}); });
  structured<structured_div_Tensor_mode>(
      [](const Iter& iter, T, T, std::optional<std::string_view> mode) { divide_rounding(iter, mode); });
  implement("floor_divide", [](T self, T other) { return self.div(other, "floor"); });
  implement("floor_divide_.Tensor",
            [](Tensor& self, T other) -> Tensor& { return self.div_(other, "floor"); });
  implement("floor_divide.out",
            [](T self, T other, Tensor& out) -> Tensor& { return at::div_out(out, self, other, "floor"); });
  structured<structured_fmod_Tensor>([](const Iter& iter, T, T) { divide<math::fmod>(iter, false); });
  structured<structured_remainder_Tensor>(
      [](const Iter& iter, T, T) { divide<math::remainder>(iter, false); });
  implement("remainder.Scalar_Tensor",
            [](S self, T other) { return native::wrapped_scalar_tensor(self).remainder(other); });

  pointwise<structured_pow_Tensor_Tensor>(kNumber, math::pow);
  structured<structured_pow_Tensor_Scalar>(
      [](const Iter& iter, T, S exponent) { power_of_tensor(iter, exponent); });
  structured<structured_pow_Scalar>(
      [](auto& op, S base, T exponent) { power_of_scalar(op.out(), base, exponent); });
  pointwise<structured_xlogy_Tensor>(kFloat, math::xlogy);
  pointwise<structured_special_xlog1py>(kFloat, ops::xlog1py);
  pointwise<structured_logaddexp>(kFloating, math::logaddexp);
  pointwise<structured_logaddexp2>(kFloat, ops::logaddexp2);
  pointwise<structured_atan2>(kFloat, math::atan2);
  pointwise<structured_hypot>(kFloat, math::hypot);
  pointwise<structured_copysign_Tensor>(kFloat, math::copysign);
  structured<structured_nextafter>([](const Iter& iter, T, T) {
    pointwise(iter, kFloat, ops::next_after(to_dtype(iter.common_dtype())));
  });
  structured<structured_gcd>([](const Iter& iter, T, T) {
    pointwise(iter, kInteger, ops::gcd_or_lcm(to_dtype(iter.common_dtype()), false));
  });
  structured<structured_lcm>([](const Iter& iter, T, T) {
    pointwise(iter, kInteger, ops::gcd_or_lcm(to_dtype(iter.common_dtype()), true));
  });

  pointwise<structured_bitwise_and_Tensor>(kIntegral | kWideUnsigned, ops::bitwise_and);
  pointwise<structured_bitwise_or_Tensor>(kIntegral | kWideUnsigned, ops::bitwise_or);
  pointwise<structured_bitwise_xor_Tensor>(kIntegral | kWideUnsigned, ops::bitwise_xor);
  pointwise<structured_bitwise_left_shift_Tensor>(kInteger, math::shift_left);
  pointwise<structured_bitwise_right_shift_Tensor>(kInteger, math::shift_right);
  implement("__lshift__.Tensor", at::_ops::bitwise_left_shift_Tensor::call);
  implement("__rshift__.Tensor", at::_ops::bitwise_right_shift_Tensor::call);
  implement("__lshift__.Scalar", at::_ops::bitwise_left_shift_Tensor_Scalar::call);
  implement("__rshift__.Scalar", at::_ops::bitwise_right_shift_Tensor_Scalar::call);
  implement("__ilshift__.Tensor", at::_ops::bitwise_left_shift__Tensor::call);
  implement("__irshift__.Tensor", at::_ops::bitwise_right_shift__Tensor::call);
  implement("__ilshift__.Scalar", at::_ops::bitwise_left_shift__Tensor_Scalar::call);
  implement("__irshift__.Scalar", at::_ops::bitwise_right_shift__Tensor_Scalar::call);

  pointwise<structured_addcmul>(kNumber, ops::addcmul);
  pointwise<structured_addcdiv>(kFloating, ops::addcdiv);
  pointwise<structured_lerp_Scalar>(kFloating, ops::lerp);
  pointwise<structured_lerp_Tensor>(kFloating, ops::lerp);

  implement_stub(native::complex_stub,
                 [](at::TensorIterator& iter) { pointwise(iter, kFloat, lang::complex); });
  implement("complex.out", native::complex_out);
  implement_stub(native::polar_stub, [](at::TensorIterator& iter) { pointwise(iter, kFloat, ops::polar); });
  implement("polar.out", native::polar_out);
}

}  // namespace
}  // namespace anygpu::backend::binary
