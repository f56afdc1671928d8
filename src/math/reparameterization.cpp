#include "math/random.h"

namespace anygpu::math {
namespace {

// A polynomial in several variables. The coefficients are nested as the variables are listed, lowest first.
Value polynomial(double coefficient) { return coefficient; }

template <class Coefficients, class... Others>
Value polynomial(const Coefficients& coefficients, Value x, Others... others) {
  Value sum = like(x, 0);
  for (size_t i = std::size(coefficients); i-- > 0;) sum = sum * x + polynomial(coefficients[i], others...);
  return sum;
}

constexpr double kGammaAbove[3][4] = {{0.16009398, -0.094634809, 0.025146376, -0.0030648343},
                                      {0.53487893, 0.1298071, 0.065735949, -0.0015649758},
                                      {0.040121004, -0.0065914022, -0.0026286047, -0.0013441777}};
constexpr double kGammaBelow[3][4] = {{1, 0.32668115, 0.10406089, 0.0014179084},
                                      {0.16639465, 0.020070113, -0.0035938915, -0.00058392623},
                                      {0.017050642, -0.0021309326, 0.00085092367, -1.5247877e-07}};
constexpr double kBetaAbove[3][3][4] = {
    {{1.003668233, -0.01061107488, -0.0657888334, 0.01201642863},
     {0.6336835991, -0.3557432599, 0.05486251648, -0.001465281033},
     {-0.03276231906, 0.004474107445, 0.002429354597, -0.0001557569013}},
    {{0.221950385, -0.3187676331, 0.01799915743, 0.01074823814},
     {-0.2951249643, 0.06219954479, 0.01535556598, 0.001550077057},
     {0.02155310298, 0.004170831599, 0.001292462449, 6.976601077e-05}},
    {{-0.05980841433, 0.008441916499, 0.01085618172, 0.002319392565},
     {0.02911413504, 0.01400243777, -0.002721828457, 0.000751041181},
     {0.005900514878, -0.001936558688, -9.495446725e-06, 5.385558597e-05}}};
constexpr double kBetaBelow[3][3][4] = {
    {{1, -0.02924021934, -0.04438342661, 0.007285809825},
     {0.6357567472, -0.3473456711, 0.05454656494, -0.002407477521},
     {-0.03301322327, 0.004845219414, 0.00231480583, -0.0002307248149}},
    {{0.5925320577, -0.1757678135, 0.01505928619, 0.000564515273},
     {0.1014815858, -0.06589186703, 0.01272886114, -0.0007316646956},
     {-0.007258481865, 0.001096195486, 0.0003934994223, -4.12701925e-05}},
    {{0.06469649321, -0.0236701437, 0.002902096474, -5.896963079e-05},
     {0.001925008108, -0.002869809258, 0.0008000589141, -6.063713228e-05},
     {-0.0003477407336, 6.959756487e-05, 1.097287507e-05, -1.650964693e-06}}};

Value unless_nan(Value x) { return select(is_nan(x), 0, x); }

// Gamma(x) over Stirling's formula, to second order.
Value stirling_factor(Value x) {
  const Value r = reciprocal(12 * x);
  return 1 + r * (1 + 0.5 * r);
}

// log(1 + t) - t, whose terms cancel near zero.
Value log1p_less_linear(Value t) {
  const Value u = divide(t, 2 + t), square = u * u;
  Value series = like(t, 0);
  for (int odd = 15; odd >= 3; odd -= 2) series = (series + 2.0 / odd) * square;
  return select(abs(t) < 0.125, u * (series - t), log1p(t) - t);
}

// The sum over k of t(k) * (offset + 1 / (shape + k)) / (shape + k), where t(k) = t(k - 1) * ratio(k).
Value power_series(int terms, Value shape, Value offset, const std::function<Value(Value)>& ratio) {
  Variable term(like(shape, 1)), sum(like(shape, 0));
  loop(terms, [&](Value i) {
    const Value k = convert(i, shape.type()), inverse = reciprocal(shape + k);
    sum = sum + term * inverse * (offset + inverse);
    term = term * ratio(k + 1);
  });
  return sum;
}

Value gamma_near_zero(Value shape, Value x) {
  return unless_nan(x * exp(x) *
                    power_series(6, shape, digamma(shape) - log(x), [&](Value k) { return divide(-x, k); }));
}

// From the saddle point of Lugannani and Rice, in t = x / shape - 1.
Value gamma_large_shape(Value shape, Value x) {
  const Value r = reciprocal(shape), y = x * r, t = divide(x - shape, shape);
  const auto near_mean = [&] {
    return (288 + r * (24 + r)) * (1440 + y * (3600 - 720 * y) + r * (107 + y * (318 - 65 * y))) *
           (1 / 1244160.0);
  };
  const auto far = [&] {
    const Value gap = -2 * log1p_less_linear(t), log_y = log(y);
    const Value correction = divide(log_y, gap * copysign(sqrt(gap), t)) - divide(1 + y, 2 * t * t);
    return stirling_factor(shape) * y * (divide(log_y, t) - r * correction);
  };
  return choose(0.9F * shape <= x && x <= 1.1F * shape, near_mean, far);
}

Value gamma_fitted(Value shape, Value x) {
  const Value u = log(divide(x, shape)), v = log(shape);
  return exp(divide(polynomial(kGammaAbove, u, v), polynomial(kGammaBelow, u, v)));
}

struct Beta {
  Value near_zero() const {
    const Value series =
        power_series(11, a, -spread - log(x), [&](Value k) { return divide((k - b) * x, k); });
    return unless_nan(x * exp(-b * log1p(-x)) * series);
  }

  // A series in 1 - x, whose terms are products with their derivatives by `a`.
  Value near_one() const {
    Variable term(like(x, 1)), slope(like(x, 0)), sum(divide(spread, b));
    loop(1, u32(9), 1, [&](Value i) {
      const Value k = convert(i, x.type()), step = divide(x - 1, k);
      slope = step * (slope * (a - k) + term);
      term = step * term * (a - k);
      sum = sum + divide(slope + spread * term, b + k);
    });
    return unless_nan(exp((1 - a) * log(x)) * sum);
  }

  // From the saddle point, and where that is singular, from its expansion about the mean.
  Value large_shapes() const {
    const Value m = divide(a, total), n = divide(b, total), d = x - m, r = reciprocal(total);
    const auto near_mean = [&] {
      const Value ratio = divide(b, a);
      const Value by_a = ratio * (47 * x * ratio + 43 + (320 + 540 * b) * x) + 177 + 540 * b - 270 * x;
      const Value by_b = 453 - 455 * x + (1 - x) * (1620 * b + divide(1080 * b - 88, ratio));
      return divide((12 * m + r) * (12 * n + r) * (divide(by_a, a) + divide(by_b, b)),
                    12960 * (1 - x) * (1 + 12 * total));
    };
    const auto far = [&] {
      const Value gap = -(n * log1p_less_linear(divide(-d, n)) + m * log1p_less_linear(divide(d, m)));
      const Value pole = divide(x * n * n + (1 - x) * m * (1 + m), 2 * m * d * d);
      const Value saddle = reciprocal(2 * gap * copysign(sqrt(2 * m * n * gap), d));
      const Value stirling = divide(stirling_factor(a) * stirling_factor(b), stirling_factor(total));
      const Value log_ratio = log1p(divide(d, m));
      return x * stirling * r * (divide(log_ratio, d) + r * (pole - log_ratio * saddle));
    };
    return choose(abs(d) <= 0.1 * sqrt(divide(m * n, total + 1)), near_mean, far);
  }

  Value fitted() const {
    const Value u = log(x), v = log(a) - u, w = log(total) - v;
    return divide(polynomial(kBetaAbove, u, v, w) * x * spread, polynomial(kBetaBelow, u, v, w) * b);
  }

  Value x, a, b, total;
  Value spread;  // digamma(total) - digamma(a)
};

}  // namespace

Value gamma_sample_slope(Value shape, Value x) {
  const auto elsewhere = [&] {
    return choose(
        shape > 8, [&] { return gamma_large_shape(shape, x); }, [&] { return gamma_fitted(shape, x); });
  };
  return choose(less(x, 0.8F), [&] { return gamma_near_zero(shape, x); }, elsewhere);
}

Value beta_sample_slope(Value x, Value shape, Value total) {
  const Beta beta = {x, shape, total - shape, total, digamma(total) - digamma(shape)};
  const Value inwards = total * x * (1 - x);
  const auto inside = [&] {
    return choose(
        less(6, beta.a) && less(6, beta.b), [&] { return beta.large_shapes(); },
        [&] { return beta.fitted(); });
  };
  const auto above_zero = [&] {
    return choose(less_equal(0.5, x) && less(inwards, 0.75), [&] { return beta.near_one(); }, inside);
  };
  return choose(less_equal(x, 0.5) && less(inwards, 2.5), [&] { return beta.near_zero(); }, above_zero);
}

}  // namespace anygpu::math
