#include <ATen/Dispatch.h>
#include <ATen/native/UnaryOps.h>
#include <ATen/ops/_resize_output_native.h>
#include <ATen/ops/abs_native.h>
#include <ATen/ops/acos_meta.h>
#include <ATen/ops/acosh_meta.h>
#include <ATen/ops/angle_native.h>
#include <ATen/ops/asin_meta.h>
#include <ATen/ops/asinh_meta.h>
#include <ATen/ops/atan_meta.h>
#include <ATen/ops/atanh_meta.h>
#include <ATen/ops/bitwise_not_meta.h>
#include <ATen/ops/ceil_meta.h>
#include <ATen/ops/conj_physical_native.h>
#include <ATen/ops/cos_meta.h>
#include <ATen/ops/cosh_meta.h>
#include <ATen/ops/erf_meta.h>
#include <ATen/ops/erfc_meta.h>
#include <ATen/ops/erfinv_meta.h>
#include <ATen/ops/exp2_meta.h>
#include <ATen/ops/exp_meta.h>
#include <ATen/ops/expm1_meta.h>
#include <ATen/ops/floor_meta.h>
#include <ATen/ops/frac_meta.h>
#include <ATen/ops/frexp_native.h>
#include <ATen/ops/isnan_native.h>
#include <ATen/ops/isneginf_meta.h>
#include <ATen/ops/isposinf_meta.h>
#include <ATen/ops/log10_meta.h>
#include <ATen/ops/log1p_meta.h>
#include <ATen/ops/log2_meta.h>
#include <ATen/ops/log_meta.h>
#include <ATen/ops/logical_not_native.h>
#include <ATen/ops/logit_backward_meta.h>
#include <ATen/ops/logit_native.h>
#include <ATen/ops/nan_to_num_native.h>
#include <ATen/ops/neg_meta.h>
#include <ATen/ops/reciprocal_meta.h>
#include <ATen/ops/round_meta.h>
#include <ATen/ops/rsqrt_meta.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/sgn_meta.h>
#include <ATen/ops/sigmoid_meta.h>
#include <ATen/ops/sign_meta.h>
#include <ATen/ops/signbit_meta.h>
#include <ATen/ops/sin_meta.h>
#include <ATen/ops/sinc_meta.h>
#include <ATen/ops/sinh_meta.h>
#include <ATen/ops/sqrt_meta.h>
#include <ATen/ops/tan_meta.h>
#include <ATen/ops/tanh_meta.h>
#include <ATen/ops/trunc_meta.h>

#include <numbers>

#include "math/arithmetic.h"
#include "math/complex.h"
#include "math/error_function.h"
#include "math/exponential.h"
#include "math/trigonometric.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using Iter = at::TensorIteratorBase;

template <Value (*function)(Value), Types types>
void stub(Iter& iter) {
  pointwise(iter, types, function);
}

// PyTorch's own form goes through a complex temporary.
template <Value (*function)(Value)>
Tensor& complex_to_real(const Tensor& self, Tensor& out) {
  expect(at::canCast(c10::toRealValueType(self.scalar_type()), out.scalar_type()) &&
         is_in(kComplex, self.scalar_type()));
  at::native::resize_output(out, self.sizes());
  const at::TensorIterator iter =
      at::TensorIteratorConfig().check_all_same_dtype(false).add_output(out).add_const_input(self).build();
  pointwise(iter, kComplex, function);
  return out;
}

Value sinc(Value x) {
  const Value angle = like(x, std::numbers::pi) * x;
  return select(math::is_zero(x), 1, math::divide(math::sin(angle), angle));
}

Value nan_to_num(Value x, Value nan, Value positive, Value negative) {
  const auto part = [&](Value y) {
    return select(math::is_nan(y), nan,
                  select(math::is_inf(y), select(math::sign_bit(y), negative, positive), y));
  };
  return is_complex(x.type()) ? complex(part(real(x)), part(imag(x))) : part(x);
}

void nan_to_num_kernel(Iter& iter, std::optional<double> nan, std::optional<double> positive,
                       std::optional<double> negative) {
  const ScalarType part = c10::toRealValueType(iter.dtype());
  expect(is_in(kFloating, iter.dtype()));
  const double largest = AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, part, "nan_to_num", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::max());
  });
  const auto constant = [&](double value) { return element(at::scalar_tensor(value, at::kDouble), 0, part); };
  pointwise(iter, kFloating, nan_to_num,
            {constant(nan.value_or(0)), constant(positive.value_or(largest)),
             constant(negative.value_or(-largest))});
}

void round_decimals(const Iter& iter, const Tensor&, int64_t decimals) {
  const auto finer = [](Value x, Value power) { return math::divide(math::round(x * power), power); };
  const auto coarser = [](Value x, Value power) { return math::round(math::divide(x, power)) * power; };
  pointwise(iter, decimals == 0 ? kSigned : kFloat, decimals < 0 ? Function(coarser) : finer,
            {math_scalar(std::pow(10.0, std::abs(decimals)), iter.dtype())});
}

void logit(Iter& iter, const Scalar& eps) {
  const auto clamped = [](Value x, Value margin) {
    const Value inside =
        select(math::less(x, margin), margin, select(math::less(1 - margin, x), 1 - margin, x));
    const Value p = select(margin < 0, x, inside);
    return math::log(math::divide(p, 1 - p));
  };
  pointwise(iter, kFloat, clamped, {math_scalar(eps, iter.common_dtype())});
}

void logit_backward(const Iter& iter, std::optional<double> eps) {
  const auto slope = [](Value grad, Value x, Value margin) {
    const Value edge = math::maximum(margin, 0), outside = math::less(x, edge) || math::less(1 - edge, x);
    return select(outside, select(margin < 0, math::nan_like(x), 0),
                  math::divide(grad, math::abs(x) * (1 - x)));
  };
  pointwise(iter, kFloat, slope, {math_scalar(eps.value_or(-1), iter.common_dtype())});
}

Values frexp(Value x) {
  const auto [mantissa, exponent] = math::decompose(x);
  const Value regular = math::is_finite(x) && !math::is_zero(x);
  return {select(regular, math::copysign(0.5 * mantissa, x), x), select(regular, exponent + 1, 0)};
}

}  // namespace

ANYGPU_OPERATORS {
  pointwise<structured_neg>("neg", kNumber, [](Value x) { return -x; });
  pointwise<structured_bitwise_not>("bitwise_not", kIntegral, [](Value x) { return ~x; });
  pointwise<structured_sign>("sign", kReal, math::sign);
  pointwise<structured_sgn>("sgn", kAll, math::sign);
  pointwise<structured_signbit>("signbit", kReal, math::sign_bit);
  pointwise<structured_isposinf>("isposinf", kReal,
                                 [](Value x) { return math::is_inf(x) && !math::sign_bit(x); });
  pointwise<structured_isneginf>("isneginf", kReal,
                                 [](Value x) { return math::is_inf(x) && math::sign_bit(x); });
  pointwise<structured_floor>("floor", kSigned, math::floor);
  pointwise<structured_ceil>("ceil", kSigned, math::ceil);
  pointwise<structured_trunc>("trunc", kSigned, math::trunc);
  pointwise<structured_round>("round", kSigned, math::round);
  structured<structured_round_decimals>(
      "round.decimals",
      [](const Iter& iter, const Tensor& self, int64_t decimals) { round_decimals(iter, self, decimals); });
  pointwise<structured_frac>("frac", kFloat, [](Value x) { return x - math::trunc(x); });
  pointwise<structured_reciprocal>("reciprocal", kFloating, math::reciprocal);
  pointwise<structured_sqrt>("sqrt", kFloating, math::sqrt);
  pointwise<structured_rsqrt>("rsqrt", kFloating, math::rsqrt);

  pointwise<structured_exp>("exp", kFloating, math::exp);
  pointwise<structured_exp2>("exp2", kFloating, math::exp2);
  pointwise<structured_expm1>("expm1", kFloating, math::expm1);
  pointwise<structured_log>("log", kFloating, math::log);
  pointwise<structured_log2>("log2", kFloating, math::log2);
  pointwise<structured_log10>("log10", kFloating, math::log10);
  pointwise<structured_log1p>("log1p", kFloating, math::log1p);
  pointwise<structured_sigmoid>("sigmoid", kFloating, math::sigmoid);
  pointwise<structured_sin>("sin", kFloating, math::sin);
  pointwise<structured_cos>("cos", kFloating, math::cos);
  pointwise<structured_tan>("tan", kFloating, math::tan);
  pointwise<structured_asin>("asin", kFloating, math::asin);
  pointwise<structured_acos>("acos", kFloating, math::acos);
  pointwise<structured_atan>("atan", kFloating, math::atan);
  pointwise<structured_sinh>("sinh", kFloating, math::sinh);
  pointwise<structured_cosh>("cosh", kFloating, math::cosh);
  pointwise<structured_tanh>("tanh", kFloating, math::tanh);
  pointwise<structured_asinh>("asinh", kFloating, math::asinh);
  pointwise<structured_acosh>("acosh", kFloating, math::acosh);
  pointwise<structured_atanh>("atanh", kFloating, math::atanh);
  pointwise<structured_sinc>("sinc", kFloating, sinc);
  pointwise<structured_erf>("erf", kFloat, math::erf);
  pointwise<structured_erfc>("erfc", kFloat, math::erfc);
  pointwise<structured_erfinv>("erfinv", kFloat, math::erfinv);

  implement_stub(at::native::abs_stub, stub<math::abs, kSigned>);
  implement("abs.out", [](const Tensor& self, Tensor& out) -> Tensor& {
    return self.is_complex() ? complex_to_real<math::abs>(self, out) : at::native::abs_out(self, out);
  });
  implement_stub(at::native::angle_stub, stub<math::angle, kFloating>);
  implement("angle", at::native::angle);
  implement("angle.out", [](const Tensor& self, Tensor& out) -> Tensor& {
    return self.is_complex() ? complex_to_real<math::angle>(self, out) : at::native::angle_out(self, out);
  });
  implement_stub(at::native::conj_physical_stub, stub<math::conj, kAll>);
  implement("conj_physical.out", at::native::conj_physical_out);
  implement_stub(at::native::logical_not_stub, stub<math::is_zero, kAll>);
  implement("logical_not.out", at::native::logical_not_out);
  implement_stub(at::native::nan_to_num_stub, nan_to_num_kernel);
  implement("nan_to_num.out", at::native::nan_to_num_out);
  implement_stub(at::native::logit_stub, logit);
  implement("logit", at::native::logit);
  implement("logit_", at::native::logit_);
  implement("logit.out", at::native::logit_out);
  implement("isnan", at::native::isnan);
  structured<structured_logit_backward>(
      "logit_backward", [](const Iter& iter, const Tensor&, const Tensor&, std::optional<double> eps) {
        logit_backward(iter, eps);
      });
  implement_stub(at::native::frexp_stub, [](Iter& iter) {
    const Iteration iteration(iter);
    iteration.store(frexp, {iteration.input(0, iter.input_dtype())});
  });
  implement("frexp.Tensor_out", at::native::frexp_out);
}

}  // namespace anygpu::backend
