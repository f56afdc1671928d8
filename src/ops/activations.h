#pragma once

#include "math/rough.h"
#include "ops/formulas.h"

// Activation functions and their gradients. Each takes its tensors, and then its scalars.
namespace anygpu::ops {

inline Value threshold(Value x, Value other, Value limit, Value value) {
  return select(less_equal(x, limit), value, other);
}
inline Value threshold_backward(Value x, Value grad, Value limit) { return threshold(x, grad, limit, 0); }
inline Value leaky_relu(Value x, Value slope) { return select(less(0, x), x, x * slope); }
inline Value leaky_relu_backward(Value x, Value grad, Value slope) {
  return select(less(0, x), grad, grad * slope);
}
inline Value prelu_backward(Value grad, Value x, Value slope) { return leaky_relu_backward(x, grad, slope); }
inline Value prelu_slope_backward(Value grad, Value x) { return select(less(0, x), 0, x * grad); }

inline Value elu(Value x, Value alpha, Value scale, Value input_scale) {
  return select(less(x, 0), expm1(x * input_scale) * (alpha * scale), x * scale);
}
template <bool x_is_result>
Value elu_backward(Value grad, Value x, Value alpha, Value scale, Value input_scale) {
  const Value slope = x_is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
  return select(less_equal(x, 0), grad * input_scale * slope, grad * scale);
}

constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kGeluCubic = 0.044715;

inline Value normal_cdf(Value x) { return 0.5 * (1 + erf(x * (std::numbers::sqrt2 / 2))); }
inline Value gelu(Value x) { return x * normal_cdf(x); }
inline Value gelu_backward(Value grad, Value x) {
  return grad * (normal_cdf(x) + x * (kSqrtTwoOverPi / 2 * exp(x * x * -0.5)));
}

inline Value gelu_gate(Value x) { return tanh(kSqrtTwoOverPi * (x + kGeluCubic * (x * x * x))); }
inline Value tanh_gelu(Value x) { return 0.5 * x * (1 + gelu_gate(x)); }
inline Value tanh_gelu_backward(Value grad, Value x) {
  const Value t = gelu_gate(x);
  return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * (kSqrtTwoOverPi * (1 + 3 * kGeluCubic * (x * x))));
}

inline Value rough_gelu(Value x) { return x * rough::normal(x).cdf; }
inline Value rough_gelu_backward(Value grad, Value x) {
  const auto [cdf, density] = rough::normal(x);
  return grad * fma(x, density, cdf);
}
inline Value rough_gelu_gate(Value x) {
  return x * fma(x * x, 2 * kSqrtTwoOverPi * kGeluCubic, 2 * kSqrtTwoOverPi);
}
inline Value rough_tanh_gelu(Value x) { return x * rough::sigmoid(rough_gelu_gate(x)); }
inline Value rough_tanh_gelu_backward(Value grad, Value x) {
  const Value gate = rough::sigmoid(rough_gelu_gate(x));
  return grad *
         fma(x * gate * (1 - gate), fma(x * x, 6 * kSqrtTwoOverPi * kGeluCubic, 2 * kSqrtTwoOverPi), gate);
}

inline Value rough_silu(Value x) { return x * rough::sigmoid(x); }
inline Value rough_silu_backward(Value grad, Value x) {
  const Value gate = rough::sigmoid(x);
  return grad * (gate * fma(x, 1 - gate, 1));
}
inline Value silu(Value x) { return divide(x, 1 + exp(-x)); }
inline Value silu_backward(Value grad, Value x) {
  const Value gate = sigmoid(x);
  return grad * conj(gate * (1 + x * (1 - gate)));
}

inline Value mish_gate(Value x) { return tanh(log1p(exp(x))); }
inline Value mish(Value x) { return x * mish_gate(x); }
inline Value mish_backward(Value grad, Value x) {
  const Value gate = mish_gate(x);
  return grad * (gate + x * sigmoid(x) * (1 - gate * gate));
}

inline Value softplus(Value x, Value beta, Value limit) {
  return select(less(limit, x * beta), x, divide(log1p(exp(x * beta)), beta));
}
inline Value softplus_backward(Value grad, Value x, Value beta, Value limit) {
  const Value grown = exp(x * beta);
  return select(less(limit, x * beta), grad, divide(grad * grown, grown + 1));
}
inline Value sigmoid_backward(Value grad, Value y) { return grad * conj(1 - y) * conj(y); }
inline Value tanh_backward(Value grad, Value y) { return grad * conj(1 - y * y); }
inline Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }
inline Value log_sigmoid_backward(Value grad, Value x) { return grad * sigmoid(-x); }
inline Value glu(Value x, Value gate) { return x * sigmoid(gate); }
inline Value glu_gate_backward(Value grad, Value x, Value gate) {
  const Value open = sigmoid(gate);
  return (1 - open) * open * x * grad;
}

inline Value hardsigmoid(Value x) { return divide(clamp(x + 3, 0, 6), 6); }
inline Value hardsigmoid_backward(Value grad, Value x) {
  return select(less(-3, x) && less(x, 3), grad * (1.0 / 6), 0);
}
inline Value hardswish(Value x) { return divide(x * clamp(x + 3, 0, 6), 6); }
inline Value hardswish_backward(Value grad, Value x) {
  return select(less_equal(x, -3), 0, select(less(x, 3), grad * (divide(x, 3) + 0.5), grad));
}
inline Value hardtanh_backward(Value grad, Value x, Value low, Value high) {
  return select(less_equal(x, low) || less_equal(high, x), 0, grad);
}
inline Value shrink_backward(Value grad, Value x, Value bound) {
  return select(less_equal(-bound, x) && less_equal(x, bound), 0, grad);
}
inline Value hardshrink(Value x, Value bound) { return shrink_backward(x, x, bound); }
inline Value softshrink(Value x, Value bound) {
  // The CPU's `x * 0`, which some compilers would turn into 0.
  const Value vanished = math::copysign(select(math::is_finite(x), like(x, 0), math::nan_like(x)), x);
  return select(less(bound, x), x - bound, select(less(x, -bound), x + bound, vanished));
}

}  // namespace anygpu::ops
