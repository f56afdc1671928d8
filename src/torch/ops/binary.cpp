#include <ATen/ScalarOps.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/add_meta.h>
#include <ATen/ops/addcdiv_meta.h>
#include <ATen/ops/addcmul_meta.h>
#include <ATen/ops/atan2_meta.h>
#include <ATen/ops/bitwise_and_meta.h>
#include <ATen/ops/bitwise_left_shift_meta.h>
#include <ATen/ops/bitwise_or_meta.h>
#include <ATen/ops/bitwise_right_shift_meta.h>
#include <ATen/ops/bitwise_xor_meta.h>
#include <ATen/ops/complex_native.h>
#include <ATen/ops/copysign_meta.h>
#include <ATen/ops/div.h>
#include <ATen/ops/div_meta.h>
#include <ATen/ops/fmod_meta.h>
#include <ATen/ops/gcd_meta.h>
#include <ATen/ops/hypot_meta.h>
#include <ATen/ops/lcm_meta.h>
#include <ATen/ops/lerp_meta.h>
#include <ATen/ops/logaddexp2_meta.h>
#include <ATen/ops/logaddexp_meta.h>
#include <ATen/ops/mul_meta.h>
#include <ATen/ops/nextafter_meta.h>
#include <ATen/ops/polar_native.h>
#include <ATen/ops/pow_meta.h>
#include <ATen/ops/remainder_meta.h>
#include <ATen/ops/special_xlog1py_meta.h>
#include <ATen/ops/sub_meta.h>
#include <ATen/ops/xlogy_meta.h>

#include <numbers>

#include "math/arithmetic.h"
#include "math/exponential.h"
#include "math/trigonometric.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using Iter = at::TensorIteratorBase;

Value plus(Value a, Value b) { return a + b; }
Value minus(Value a, Value b) { return a - b; }
Value plus_scaled(Value a, Value b, Value alpha) { return fma(alpha, b, a); }

void add(const Iter& iter, const Scalar& alpha, bool subtracts) {
  // The CPU multiplies by a complex 1 too, which changes signed zeros and infinities.
  if (!alpha.isBoolean() && alpha.equal(1) && !is_in(kComplex, iter.common_dtype()))
    return pointwise(iter, kAll, subtracts ? minus : plus);
  pointwise(iter, kAll, plus_scaled, {scalar(subtracts ? -alpha : alpha, iter.common_dtype())});
}

// The CPU multiplies and divides 16-bit floats by a scalar that it has not rounded to 16 bits.
Operands with_exact_scalar(const Iteration& iteration) {
  const Iter& iter = iteration.iter;
  return {iteration.input(0, iter.common_dtype()),
          iteration.input(
              1, iter.input_base(1).numel() == 1 ? math_dtype(iter.common_dtype()) : iter.common_dtype())};
}

void scale(const Iter& iter, Types types, Function function) {
  expect(is_in(types, iter.common_dtype()));
  const Iteration iteration(iter);
  iteration.run(function, with_exact_scalar(iteration));
}

template <Value (*function)(Value, Value)>
Value unless_by_zero(Value a, Value b, const Argument& fault) {
  fault.fail_if(b == 0);
  return function(a, select(b == 0, 1, b));
}

template <Value (*function)(Value, Value)>
void divide(const Iter& iter, bool exact_scalar) {
  if (!is_in(kInteger, iter.common_dtype()))
    return exact_scalar ? scale(iter, kFloat, function) : pointwise(iter, kFloat, function);
  TORCH_CHECK(iter.numel() == 0 || !iter.input(1).is_cpu() || iter.input(1).is_nonzero(),
              "ZeroDivisionError");
  pointwise(iter, kInteger, unless_by_zero<function>,
            {queue_of(iter.output()).fault("ZeroDivisionError", false)});
}

void divide_rounding(const Iter& iter, std::optional<std::string_view> mode) {
  if (!mode) return scale(iter, kFloating, math::divide);
  mode == "trunc" ? divide<math::trunc_divide>(iter, true) : divide<math::floor_divide>(iter, true);
}

// The exponents that the CPU treats apart, with their own special values.
void power_of_tensor(const Iter& iter, const Scalar& exponent) {
  const ScalarType dtype = iter.common_dtype();
  if (exponent.equal(0.0) || exponent.equal(false))
    return pointwise(iter, kAll, [](Value x) { return like(x, 1); });
  if (exponent.equal(1.0) || exponent.equal(true)) return pointwise(iter, kAll, [](Value x) { return x; });
  if (exponent.equal(2.0)) return pointwise(iter, kNumber, [](Value x) { return x * x; });
  if (is_in(kFloating, dtype) && dtype != at::kHalf) {
    if (exponent.equal(3.0)) return pointwise(iter, kFloating, [](Value x) { return x * x * x; });
    if (exponent.equal(0.5)) return pointwise(iter, kFloating, math::sqrt);
    if (exponent.equal(-0.5)) return pointwise(iter, kFloating, math::rsqrt);
    if (exponent.equal(-1.0)) return pointwise(iter, kFloating, math::reciprocal);
    if (exponent.equal(-2.0))
      return pointwise(iter, kFloating, [](Value x) { return math::reciprocal(x * x); });
  }
  pointwise(iter, kNumber, math::pow, {scalar(exponent, dtype)});
}

void power_of_scalar(const Tensor& out, const Scalar& base, const Tensor& exponent) {
  if (base.equal(1.0)) {
    out.fill_(1);
    return;
  }
  at::assert_no_internal_overlap(out);
  at::assert_no_partial_overlap(out, exponent);
  expect(is_in(kNumber, out.scalar_type()));
  const Tensor host = at::native::wrapped_scalar_tensor(base);
  map_into(out, math::pow,
           {element(host, 0, out.scalar_type()), element(exponent, out.dim(), out.scalar_type())});
}

// From whichever end is nearer, so that both ends are exact.
Value lerp(Value start, Value end, Value weight) {
  const Value near_start = math::less(math::abs(weight), 0.5);
  return fma(select(near_start, weight, weight - 1), end - start, select(near_start, start, end));
}

Value xlog1py(Value x, Value y) {
  return select(math::is_nan(y), y, select(math::is_zero(x), 0, x * math::log1p(y)));
}

Value logaddexp2(Value a, Value b) {
  return select(math::is_inf(a) && math::equal(a, b), a,
                math::maximum(a, b) + math::log1p(math::exp2(-math::abs(a - b))) * std::numbers::log2e);
}

// As on the CPU, the magnitude of the lowest integer wraps around.
Value gcd(Value a, Value b, const Argument& stored) {
  const auto magnitude = [&](Value x) { return round_to(static_cast<DType>(stored.option), math::abs(x)); };
  return math::gcd(magnitude(a), magnitude(b));
}

Value lcm(Value a, Value b, const Argument& stored) {
  const Value divisor = gcd(a, b, stored);
  return select(divisor == 0, 0, math::abs(a / select(divisor == 0, 1, divisor) * b));
}

// Steps by one unit of the stored type, which for 16-bit floats is not one of float32.
void next_after(const Iter& iter) {
  const auto narrow = [](Value from, Value towards, const Argument& stored) {
    const auto dtype = static_cast<DType>(stored.option);
    const Value bits = encode(dtype, from)[0], away = math::less(from, towards) ^ math::sign_bit(from);
    const Value first = (encode(dtype, towards)[0] & 0x8000) | 1;
    const Value next = decode(dtype, {select(math::is_zero(from), first, select(away, bits + 1, bits - 1))});
    return select(math::is_nan(from) || math::is_nan(towards), math::nan_like(from),
                  select(math::equal(from, towards), towards, next));
  };
  if (!at::isReducedFloatingType(iter.common_dtype())) return pointwise(iter, kFloat, math::next_after);
  pointwise(iter, kFloat, narrow, {dtype_option(iter.common_dtype())});
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  structured<structured_add_Tensor>(
      "add.Tensor", [](const Iter& iter, T, T, const Scalar& alpha) { add(iter, alpha, false); });
  structured<structured_sub_Tensor>(
      "sub.Tensor", [](const Iter& iter, T, T, const Scalar& alpha) { add(iter, alpha, true); });
  implement("rsub.Tensor", [](T self, T other, const Scalar& alpha) { return other.sub(self, alpha); });
  structured<structured_mul_Tensor>("mul.Tensor", [](const Iter& iter, T, T) {
    scale(iter, kAll, [](Value a, Value b) { return a * b; });
  });
  structured<structured_div_Tensor>("div.Tensor", [](const Iter& iter, T, T) { divide_rounding(iter, {}); });
  structured<structured_div_Tensor_mode>(
      {"div.Tensor_mode", "out_mode"},
      [](const Iter& iter, T, T, std::optional<std::string_view> mode) { divide_rounding(iter, mode); });
  implement("floor_divide", [](T self, T other) { return self.div(other, "floor"); });
  implement("floor_divide_.Tensor",
            [](Tensor& self, T other) -> Tensor& { return self.div_(other, "floor"); });
  implement("floor_divide.out",
            [](T self, T other, Tensor& out) -> Tensor& { return at::div_out(out, self, other, "floor"); });
  structured<structured_fmod_Tensor>("fmod.Tensor",
                                     [](const Iter& iter, T, T) { divide<math::fmod>(iter, false); });
  structured<structured_remainder_Tensor>(
      "remainder.Tensor", [](const Iter& iter, T, T) { divide<math::remainder>(iter, false); });
  implement("remainder.Scalar_Tensor", [](const Scalar& self, T other) {
    return at::native::wrapped_scalar_tensor(self).remainder(other);
  });

  pointwise<structured_pow_Tensor_Tensor>("pow.Tensor_Tensor", kNumber, math::pow);
  structured<structured_pow_Tensor_Scalar>(
      "pow.Tensor_Scalar",
      [](const Iter& iter, T, const Scalar& exponent) { power_of_tensor(iter, exponent); });
  structured<structured_pow_Scalar>("pow.Scalar", [](auto& op, const Scalar& base, T exponent) {
    power_of_scalar(op.out(), base, exponent);
  });
  pointwise<structured_xlogy_Tensor>({"xlogy.Tensor", "OutTensor"}, kFloat, math::xlogy);
  pointwise<structured_special_xlog1py>("special_xlog1py", kFloat, xlog1py);
  pointwise<structured_logaddexp>("logaddexp", kFloating, math::logaddexp);
  pointwise<structured_logaddexp2>("logaddexp2", kFloat, logaddexp2);
  pointwise<structured_atan2>("atan2", kFloat, math::atan2);
  pointwise<structured_hypot>("hypot", kFloat, math::hypot);
  pointwise<structured_copysign_Tensor>("copysign.Tensor", kFloat, math::copysign);
  structured<structured_nextafter>("nextafter", [](const Iter& iter, T, T) { next_after(iter); });
  structured<structured_gcd>("gcd", [](const Iter& iter, T, T) {
    pointwise(iter, kInteger, gcd, {dtype_option(iter.common_dtype())});
  });
  structured<structured_lcm>("lcm", [](const Iter& iter, T, T) {
    pointwise(iter, kInteger, lcm, {dtype_option(iter.common_dtype())});
  });

  pointwise<structured_bitwise_and_Tensor>("bitwise_and.Tensor", kIntegral,
                                           [](Value a, Value b) { return a & b; });
  pointwise<structured_bitwise_or_Tensor>("bitwise_or.Tensor", kIntegral,
                                          [](Value a, Value b) { return a | b; });
  pointwise<structured_bitwise_xor_Tensor>("bitwise_xor.Tensor", kIntegral,
                                           [](Value a, Value b) { return a ^ b; });
  pointwise<structured_bitwise_left_shift_Tensor>("bitwise_left_shift.Tensor", kInteger, math::shift_left);
  pointwise<structured_bitwise_right_shift_Tensor>("bitwise_right_shift.Tensor", kInteger, math::shift_right);
  implement("__lshift__.Tensor", [](T self, T other) { return self.bitwise_left_shift(other); });
  implement("__rshift__.Tensor", [](T self, T other) { return self.bitwise_right_shift(other); });
  implement("__lshift__.Scalar", [](T self, const Scalar& other) { return self.bitwise_left_shift(other); });
  implement("__rshift__.Scalar", [](T self, const Scalar& other) { return self.bitwise_right_shift(other); });
  implement("__ilshift__.Tensor",
            [](Tensor& self, T other) -> Tensor& { return self.bitwise_left_shift_(other); });
  implement("__irshift__.Tensor",
            [](Tensor& self, T other) -> Tensor& { return self.bitwise_right_shift_(other); });
  implement("__ilshift__.Scalar",
            [](Tensor& self, const Scalar& other) -> Tensor& { return self.bitwise_left_shift_(other); });
  implement("__irshift__.Scalar",
            [](Tensor& self, const Scalar& other) -> Tensor& { return self.bitwise_right_shift_(other); });

  pointwise<structured_addcmul>("addcmul", kNumber,
                                [](Value x, Value a, Value b, Value factor) { return x + factor * a * b; });
  pointwise<structured_addcdiv>("addcdiv", kFloating, [](Value x, Value a, Value b, Value factor) {
    return x + math::divide(factor * a, b);
  });
  pointwise<structured_lerp_Scalar>("lerp.Scalar", kFloating, lerp);
  pointwise<structured_lerp_Tensor>("lerp.Tensor", kFloating, lerp);

  implement_stub(at::native::complex_stub,
                 [](at::TensorIterator& iter) { pointwise(iter, kFloat, lang::complex); });
  implement("complex.out", at::native::complex_out);
  implement_stub(at::native::polar_stub, [](at::TensorIterator& iter) {
    pointwise(iter, kFloat, [](Value length, Value angle) {
      return complex(length * math::cos(angle), length * math::sin(angle));
    });
  });
  implement("polar.out", at::native::polar_out);
}

}  // namespace anygpu::backend
