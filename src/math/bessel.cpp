#include "math/special.h"

#include "math/polynomials.h"

namespace anygpu::math {
namespace {

using namespace std::numbers;

Value times_power(Value value, Value x, int order) { return order == 0 ? value : value * x; }

Value near_j(int order, Value x) {
  return times_power(evaluate(order == 0 ? kBesselJ0 : kBesselJ1, fma(x * 0.125, x, -1)), x, order);
}

Value near_i(int order, Value x) {
  return times_power(evaluate(order == 0 ? kBesselI0 : kBesselI1, x * x * (1.0 / 64)), x, order);
}

// J + iY, for x >= 4. The phase turns after the sine and cosine, so that x is not rounded.
Value far_wave(int order, Value x) {
  const Value inverse = reciprocal(x), t = 8 * inverse - 1;
  const Value slow = complex(evaluate(order == 0 ? kBesselP0 : kBesselP1, t),
                             evaluate(order == 0 ? kBesselQ0 : kBesselQ1, t) * inverse);
  const auto [sine, cosine] = sincos(x);
  const Value phase =
      order == 0 ? complex(cosine + sine, sine - cosine) : complex(sine - cosine, -(cosine + sine));
  return slow * phase * (inv_sqrtpi * rsqrt(x));
}

Value on_positive_axis(Value x, Value at_zero, Value value) {
  return select(is_zero(x), at_zero, select(less(x, 0), nan_like(x), value));
}

Value airy(Value x, Value) {
  const Value root = sqrt(abs(x)), power = abs(x) * root, phase = power * (2.0 / 3), fade = rsqrt(root);
  const auto wave = [&] {
    const Value t = divide(16, power) - 1;
    const auto [sine, cosine] = sincos(phase);
    return (evaluate(kAiryP, t) * (sine + cosine) + evaluate(kAiryQ, t) * (cosine - sine)) * (sqrt2 / 2) *
           fade;
  };
  const auto rest = [&] {
    const Value decay = evaluate(kAiryDecay, divide(4 * sqrt2, power) - 1) * fade * exp(-phase);
    return select(x < 0, evaluate(kAiryLeft, 0.5 * x + 1), select(x < 2, evaluate(kAiryRight, x - 1), decay));
  };
  return select(is_finite(x), choose(x < -4, wave, rest), nan_like(x));
}

}  // namespace

Value bessel_j(int order, Value x) {
  const Value size = abs(x);
  const Value value =
      choose(less(size, 4), [&] { return near_j(order, size); }, [&] { return real(far_wave(order, size)); });
  return order == 0 ? value : negate_if(sign_bit(x), value);
}

Value bessel_y(int order, Value x) {
  const auto near = [&] {
    const Value rest = evaluate(order == 0 ? kBesselY0 : kBesselY1, fma(x * 0.125, x, -1));
    const Value singular = log(x) * near_j(order, x);
    return fma(order == 0 ? singular : singular - reciprocal(x), 2 * inv_pi, times_power(rest, x, order));
  };
  return on_positive_axis(x, -infinity_like(x),
                          choose(less(x, 4), near, [&] { return imag(far_wave(order, x)); }));
}

Value bessel_i(int order, Value x, bool scaled) {
  const Value size = abs(x), growth = exp(scaled ? -size : size);
  const auto far = [&] {
    const Value value =
        evaluate(order == 0 ? kBesselFarI0 : kBesselFarI1, divide(16, size) - 1) * rsqrt(size);
    return scaled ? value : value * growth;
  };
  const Value value =
      choose(less(size, 8), [&] { return scaled ? near_i(order, size) * growth : near_i(order, size); }, far);
  return order == 0 ? value : negate_if(less(x, 0), value);
}

Value bessel_k(int order, Value x, bool scaled) {
  const Value growth = exp(scaled ? x : -x);
  const auto near = [&] {
    const Value rest = evaluate(order == 0 ? kBesselK0 : kBesselK1, fma(x * 0.5, x, -1));
    // Half of a tiny number would be flushed.
    const Value tiny = magnitude_below(x, 2 - Format(x).bias);
    const Value singular = (log(select(tiny, x, 0.5 * x)) - select(tiny, like(x, ln2), 0)) * near_i(order, x);
    const Value value = order == 0 ? rest - singular : divide(rest, x) + singular;
    return scaled ? value * growth : value;
  };
  const auto far = [&] {
    const Value value = evaluate(order == 0 ? kBesselFarK0 : kBesselFarK1, divide(4, x) - 1) * rsqrt(x);
    return scaled ? value : value * growth;
  };
  return on_positive_axis(x, infinity_like(x), choose(less(x, 2), near, far));
}

// The phase of its waves grows faster than x.
Value airy_ai(Value x) { return in_double(airy, x, x); }

}  // namespace anygpu::math
