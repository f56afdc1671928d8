#include <ATen/native/UnaryOps.h>

#include "math/rough.h"
#include "ops/formulas.h"
#include "torch/registry.h"

namespace anygpu::backend::unary {
namespace {

template <Value (*function)(Value), Types types>
void stub(Iter& iter) {
  pointwise(iter, types, function);
}

// PyTorch's own form goes through a complex temporary.
template <Value (*function)(Value)>
Tensor& complex_to_real(T self, Tensor& out) {
  expect_valid(at::canCast(c10::toRealValueType(self.scalar_type()), out.scalar_type()) &&
               is_in(kComplex, self.scalar_type()));
  native::resize_output(out, self.sizes());
  const at::TensorIterator iter =
      at::TensorIteratorConfig().check_all_same_dtype(false).add_output(out).add_const_input(self).build();
  pointwise(iter, kComplex, function);
  return out;
}

void nan_to_num_kernel(Iter& iter, std::optional<double> nan, std::optional<double> positive,
                       std::optional<double> negative) {
  const ScalarType part = c10::toRealValueType(iter.dtype());
  expect_dtype(kFloating, iter.dtype());
  const double largest = AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, part, "nan_to_num", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::max());
  });
  const auto constant = [&](double value) { return element(at::scalar_tensor(value, at::kDouble), 0, part); };
  pointwise(iter, kFloating, ops::nan_to_num,
            {constant(nan.value_or(0)), constant(positive.value_or(largest)),
             constant(negative.value_or(-largest))});
}

ANYGPU_OPERATORS {
  pointwise<structured_neg>(kNumber, ops::neg);
  pointwise<structured_bitwise_not>(kIntegral, ops::bitwise_not);
  pointwise<structured_sign>(kReal, math::sign);
  pointwise<structured_sgn>(kAll, math::sign);
  pointwise<structured_signbit>(kReal | kWideUnsigned, math::sign_bit);
  pointwise<structured_isposinf>(kReal | kWideUnsigned, ops::is_positive_infinity);
  pointwise<structured_isneginf>(kReal | kWideUnsigned, ops::is_negative_infinity);
  pointwise<structured_floor>(kSigned | kWideUnsigned, math::floor);
  pointwise<structured_ceil>(kSigned | kWideUnsigned, math::ceil);
  pointwise<structured_trunc>(kSigned | kWideUnsigned, math::trunc);
  pointwise<structured_round>(kSigned | kWideUnsigned, math::round);
  structured<structured_round_decimals>([](const Iter& iter, T, int64_t decimals) {
    if (decimals == 0) return pointwise(iter, kSigned, math::round);
    expect_dtype(kFloat, iter.dtype());
    pointwise(iter, kFloat, decimals < 0 ? ops::round_coarser : ops::round_finer,
              {math_scalar(std::pow(10.0, std::abs(decimals)), iter.dtype())});
  });
  pointwise<structured_frac>(kFloat, ops::frac);
  pointwise<structured_reciprocal>(kFloating, math::reciprocal);
  pointwise<structured_sqrt>(kFloating, math::sqrt);
  pointwise<structured_rsqrt>(kFloating, math::rsqrt);

  pointwise<structured_exp>(kFloating, math::exp, math::rough::gradual_exp);
  pointwise<structured_exp2>(kFloating, math::exp2);
  pointwise<structured_expm1>(kFloating, math::expm1);
  pointwise<structured_log>(kFloating, math::log);
  pointwise<structured_log2>(kFloating, math::log2);
  pointwise<structured_log10>(kFloating, math::log10);
  pointwise<structured_log1p>(kFloating, math::log1p);
  pointwise<structured_sigmoid>(kFloating, math::sigmoid, math::rough::gradual_sigmoid);
  pointwise<structured_sin>(kFloating, math::sin);
  pointwise<structured_cos>(kFloating, math::cos);
  pointwise<structured_tan>(kFloating, math::tan);
  pointwise<structured_asin>(kFloating, math::asin);
  pointwise<structured_acos>(kFloating, math::acos);
  pointwise<structured_atan>(kFloating, math::atan);
  pointwise<structured_sinh>(kFloating, math::sinh);
  pointwise<structured_cosh>(kFloating, math::cosh);
  pointwise<structured_tanh>(kFloating, math::tanh, math::rough::tanh);
  pointwise<structured_asinh>(kFloating, math::asinh);
  pointwise<structured_acosh>(kFloating, math::acosh);
  pointwise<structured_atanh>(kFloating, math::atanh);
  pointwise<structured_sinc>(kFloating, ops::sinc);
  pointwise<structured_erf>(kFloat, math::erf);
  pointwise<structured_erfc>(kFloat, math::erfc);
  pointwise<structured_erfinv>(kFloat, math::erfinv);

  implement_stub(native::abs_stub, stub<math::abs, kReal | kFloat8>);
  implement("abs.out", [](T self, Tensor& out) -> Tensor& {
    return self.is_complex() ? complex_to_real<math::abs>(self, out) : native::abs_out(self, out);
  });
  implement_stub(native::angle_stub, stub < TORCH_VERSION_MINOR < 16 ? math::angle : ops::angle_by_sign,
                 kFloating >);
  implement("angle", native::angle);
  implement("angle.out", [](T self, Tensor& out) -> Tensor& {
    return self.is_complex() ? complex_to_real<math::angle>(self, out) : native::angle_out(self, out);
  });
  implement_stub(native::conj_physical_stub, stub<math::conj, kAll>);
  implement("conj_physical_", native::conj_physical_);
  implement("conj_physical.out", native::conj_physical_out);
  implement_stub(native::logical_not_stub, stub<math::is_zero, kAll>);
  implement("logical_not.out", native::logical_not_out);
  implement_stub(native::nan_to_num_stub, nan_to_num_kernel);
  implement("nan_to_num.out", native::nan_to_num_out);
  implement_stub(native::logit_stub, [](Iter& iter, S eps) {
    pointwise(iter, kFloat, ops::logit, {math_scalar(eps, iter.common_dtype())});
  });
  implement("logit", native::logit);
  implement("logit_", native::logit_);
  implement("logit.out", native::logit_out);
  implement("isnan", native::isnan);
  structured<structured_logit_backward>([](const Iter& iter, T, T, std::optional<double> eps) {
    pointwise(iter, kFloat, ops::logit_backward, {math_scalar(eps.value_or(-1), iter.common_dtype())});
  });
  implement_stub(native::frexp_stub, [](Iter& iter) {
    const Iteration iteration(iter);
    iteration.store({ops::frexp, {iteration.input(0, iter.input_dtype())}});
  });
  implement("frexp.Tensor_out", native::frexp_out);
}

}  // namespace
}  // namespace anygpu::backend::unary
