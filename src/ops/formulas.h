#pragma once

#include "ops/array.h"

// The pointwise operators that are more than a function of `math`. Each takes its tensors, then its scalars.
namespace anygpu::ops {

inline Value same(Value x) { return x; }
inline Value one(Value x) { return like(x, 1); }
inline Value neg(Value x) { return -x; }
inline Value bitwise_not(Value x) { return ~x; }
inline Value square(Value x) { return x * x; }
inline Value cube(Value x) { return x * x * x; }
inline Value inverse_square(Value x) { return reciprocal(x * x); }
inline Value frac(Value x) { return x - trunc(x); }
inline Value is_positive_infinity(Value x) { return is_inf(x) && !sign_bit(x); }
inline Value is_negative_infinity(Value x) { return is_inf(x) && sign_bit(x); }
inline Value round_finer(Value x, Value power) { return divide(round(x * power), power); }
inline Value round_coarser(Value x, Value power) { return round(divide(x, power)) * power; }

inline Value sinc(Value x) {
  const Value angle = like(x, std::numbers::pi) * x;
  return select(is_zero(x), 1, divide(sin(angle), angle));
}

inline Value nan_to_num(Value x, Value nan, Value positive, Value negative) {
  const auto part = [&](Value y) {
    return select(is_nan(y), nan, select(is_inf(y), select(sign_bit(y), negative, positive), y));
  };
  return is_complex(x.type()) ? complex(part(real(x)), part(imag(x))) : part(x);
}

// A negative margin stands for none.
inline Value logit(Value x, Value margin) {
  const Value inside = select(less(x, margin), margin, select(less(1 - margin, x), 1 - margin, x));
  const Value p = select(margin < 0, x, inside);
  return log(divide(p, 1 - p));
}

inline Value logit_backward(Value grad, Value x, Value margin) {
  const Value edge = maximum(margin, 0), outside = less(x, edge) || less(1 - edge, x);
  return select(outside, select(margin < 0, nan_like(x), 0), divide(grad, abs(x) * (1 - x)));
}

inline Values frexp(Value x) {
  const auto [mantissa, exponent] = decompose(x);
  const Value regular = is_finite(x) && !is_zero(x);
  return {select(regular, copysign(0.5 * mantissa, x), x), select(regular, exponent + 1, 0)};
}

inline Value add(Value a, Value b) { return a + b; }
inline Value sub(Value a, Value b) { return a - b; }
inline Value mul(Value a, Value b) { return a * b; }
inline Value add_scaled(Value a, Value b, Value alpha) { return fma(alpha, b, a); }
inline Value addcmul(Value x, Value a, Value b, Value factor) { return x + factor * a * b; }
inline Value addcdiv(Value x, Value a, Value b, Value factor) { return x + divide(factor * a, b); }
// Alpha scales the first vector, as on the CPU: the outer product alone might overflow.
inline Value addr(Value x, Value a, Value b, Value alpha, Value beta) { return beta * x + alpha * a * b; }
inline Value outer(Value /*x*/, Value a, Value b, Value alpha) { return alpha * a * b; }
inline Value bitwise_and(Value a, Value b) { return a & b; }
inline Value bitwise_or(Value a, Value b) { return a | b; }
inline Value bitwise_xor(Value a, Value b) { return a ^ b; }
// That of -0 is pi too.
inline Value angle_by_sign(Value z) {
  return angle(is_complex(z.type()) ? z : select(is_zero(z), copysign(like(z, 1), z), z));
}
inline Value polar(Value length, Value angle) { return complex(length * cos(angle), length * sin(angle)); }

template <Value (*divide)(Value, Value)>
Function unless_by_zero(Check check) {
  return [=](Value a, Value b) {
    check.fail_if(b == 0);
    return divide(a, select(b == 0, 1, b));
  };
}

// From whichever end is nearer, so that both ends are exact.
inline Value lerp(Value start, Value end, Value weight) {
  const Value near_start = less(abs(weight), 0.5);
  return fma(select(near_start, weight, weight - 1), end - start, select(near_start, start, end));
}

inline Value xlog1py(Value x, Value y) { return select(is_nan(y), y, select(is_zero(x), 0, x * log1p(y))); }

inline Value logaddexp2(Value a, Value b) {
  return select(is_inf(a) && equal(a, b), a, maximum(a, b) + log1p(exp2(-abs(a - b))) * std::numbers::log2e);
}

// As on the CPU, the magnitude of the lowest integer wraps around.
inline Function gcd_or_lcm(DType stored, bool is_lcm) {
  return [=](Value a, Value b) {
    const Value divisor = gcd(round_to(stored, abs(a)), round_to(stored, abs(b)));
    return is_lcm ? select(divisor == 0, 0, abs(a / select(divisor == 0, 1, divisor) * b)) : divisor;
  };
}

// Steps by one unit of the stored type, which for 16-bit floats is not one of float32.
inline Function next_after(DType stored) {
  if (size_of(stored) > 2) return math::next_after;
  return [=](Value from, Value towards) {
    const Value bits = encode(stored, from)[0], away = less(from, towards) ^ sign_bit(from);
    const Value first = (encode(stored, towards)[0] & 0x8000) | 1;
    const Value next = decode(stored, {select(is_zero(from), first, select(away, bits + 1, bits - 1))});
    return select(is_nan(from) || is_nan(towards), nan_like(from),
                  select(equal(from, towards), towards, next));
  };
}

inline Value not_equal(Value a, Value b) { return !equal(a, b); }
inline Value greater(Value a, Value b) { return less(b, a); }
inline Value greater_equal(Value a, Value b) { return less_equal(b, a); }
inline Value logical_and(Value a, Value b) { return !is_zero(a) && !is_zero(b); }
inline Value logical_or(Value a, Value b) { return !is_zero(a) || !is_zero(b); }
inline Value logical_xor(Value a, Value b) { return is_zero(a) ^ is_zero(b); }
inline Value fmax(Value a, Value b) { return select(less(a, b) || is_nan(a), b, a); }
inline Value fmin(Value a, Value b) { return select(less(b, a) || is_nan(a), b, a); }
inline Value clamp(Value x, Value low, Value high) { return minimum(maximum(x, low), high); }
inline Value heaviside(Value x, Value at_zero) {
  return select(is_zero(x), at_zero, convert(less(0, x), x.type()));
}

inline Value polygamma(Value x, Value order, Value factor) { return factor * zeta(order, x); }

inline Value entropy(Value x) {
  return select(is_zero(x), 0, select(less(x, 0), -infinity_like(x), -x * log(x)));
}

inline Value spherical_j0(Value x) {
  return select(is_inf(x), 0, select(magnitude_below(x, -30), 1, divide(sin(x), x)));
}

inline Value kaiser_window(Value n, Value middle, Value beta) {
  const Value t = divide(n - middle, middle), height = beta * sqrt(abs(1 - t * t));
  return divide(bessel_i(0, height, false), bessel_i(0, beta, false));
}

// A function of `math` with its order, and whatever follows `x`, fixed.
template <auto function, int order, auto... rest>
Value of_order(Value x) {
  return function(order, x, rest...);
}

template <auto function, auto... kind>
Value polynomial(Value x, Value degree) {
  return function(kind..., x, degree);
}

}  // namespace anygpu::ops
