
#include "math/polynomials.h"
#include "math/special.h"

namespace anygpu::math {
namespace {

using std::numbers::pi;

constexpr double kHalfLogTwoPi = 0.91893853320467274178;
constexpr double kAsymptotic = 8;  // where the fits in 1 / x^2 begin

Value epsilon_like(Value x) { return like(x, std::ldexp(1.0, -Format(x).fraction_bits - 1)); }
Value is_whole(Value x) { return equal(trunc(x), x); }

// What Stirling's formula lacks of lgamma.
Value stirling_rest(Value x) {
  const Value inverse = reciprocal(x);
  return inverse * evaluate(kStirling, 128 * inverse * inverse - 1);
}

// For x > -1/2. Working from the nearest whole number keeps the zeros at 1 and 2 exact.
Value lgamma_right(Value x) {
  const auto small = [&] {
    const Value whole = round(x), t = x - whole;
    Value product = like(x, 1);
    for (int k = 2; k < kAsymptotic; ++k) product = select(whole > k, product * (t + k), product);
    const Value shifted = t * evaluate(kLogGamma, t) - select(whole < 2, log1p(t), 0);
    return shifted + select(whole < 1, -log(abs(x)), log(product));
  };
  return choose(x < kAsymptotic, small,
                [&] { return fma(x - 0.5, log(x) - 1, (kHalfLogTwoPi - 0.5) + stirling_rest(x)); });
}

// The Euler-Maclaurin formula, for x > 1 and q > 0.
Value zeta_right(Value x, Value q) {
  // Bernoulli numbers over factorials: B(2k) / (2k)!.
  // clang-format off
  constexpr std::array kTerms = {1.0 / 12, -1.0 / 720, 1.0 / 30240, -1.0 / 1209600, 1.0 / 47900160,
      -691 / 1307674368000.0, 1 / 74724249600.0, -3617 / 10670622842880000.0, 43867 / 5109094217170944000.0};
  // clang-format on
  constexpr int kDirect = 12;
  Variable sum(like(x, 0)), last(like(x, 0));
  loop(u32(kDirect), [&](Value k) {
    last = pow(q + convert(k, x.type()), -x);
    sum = sum + last;
  });
  const Value end = q + (kDirect - 1), inverse = reciprocal(end);
  Value tail = divide(end, x - 1) - 0.5, rising = x * inverse;
  for (size_t k = 0; k < kTerms.size(); ++k) {
    tail = fma(rising, kTerms[k], tail);
    rising = rising * ((x + (2 * k + 1)) * inverse) * ((x + (2 * k + 2)) * inverse);
  }
  // Once the terms have vanished the series may diverge.
  const Value vanished = is_zero(last) || (last < epsilon_like(x) * sum && x > end);
  return select(vanished, sum, fma(last, tail, sum));
}

// The terms up to zero of a negative q are the difference of two more sums, with alternating sign.
Value reflected_zeta(Value x, Value q) {
  const Value negative = less_equal(q, 0), sign = select(is_whole(0.5 * x), like(x, 1), -1);
  Variable sum(like(x, 0));
  loop(select(negative, u32(3), 1), [&](Value i) {
    const Value start = select(i == 0, select(negative, q - floor(q), q), select(i == 1, ceil(q) - q, 1 - q));
    sum = sum + select(i == 0, 1, select(i == 1, sign, -sign)) * zeta_right(x, start);
  });
  const Value pole = equal(x, 1) || (negative && is_whole(q));
  const Value value = select(pole, infinity_like(x), select(negative && !is_whole(x), nan_like(x), sum));
  return select(less(x, 1) || (is_inf(q) && !negative && !pole), nan_like(x), value);
}

// log(1 + u) - u, where `ratio` is 1 + u.
Value log_minus_linear(Value u, Value ratio) {
  const Value s = divide(u, 2 + u), square = s * s;
  const Value series = 2 * s * square * fma(square, 0.5 * evaluate(kAtanh, square), 1.0 / 3) - u * s;
  return select(abs(s) < 0.17, series, log(ratio) - u);
}

Value lower_series(Value a, Value x) {
  Variable term(like(x, 1)), sum(like(x, 1)), divisor(a);
  repeat([&] {
    break_unless(term > epsilon_like(x) * sum);
    divisor = divisor + 1;
    term = term * divide(x, divisor);
    sum = sum + term;
  });
  return divide(sum, a);
}

// Legendre's continued fraction, summed as the differences of its convergents (Steed's method).
Value upper_fraction(Value a, Value x) {
  Variable b(x - a + 1), d(reciprocal(b)), step(Value{d}), sum(Value{d}), n(like(x, 0));
  repeat([&] {
    break_unless(abs(step) > epsilon_like(x) * sum && n < 10000);
    n = n + 1;
    b = b + 2;
    const Value pull = n * (n - a) * d;
    d = reciprocal(b - pull);
    step = step * pull * d;
    sum = sum + step;
  });
  return sum;
}

Value horner(const std::vector<double>& descending, Value x) { return evaluate({descending, descending}, x); }

// The first terms of Temme's uniform expansion, for a large and x near a.
Value temme(Value a, Value x, bool upper) {
  const Value u = divide(x - a, a), exponent = log_minus_linear(u, divide(x, a));
  const Value eta = copysign(sqrt(-2 * exponent), u);
  const Value first = horner({-571.0 / 261273600, 1.0 / 25515, -139.0 / 777600, 1.0 / 2835, 1.0 / 864,
                              -2.0 / 135, 1.0 / 12, -1.0 / 3},
                             eta);
  const Value second = horner({1.0 / 4860, -77.0 / 77760, 1.0 / 378, -1.0 / 288, -1.0 / 540}, eta);
  const Value rest = exp(a * exponent) * rsqrt(2 * pi * a) * (first + divide(second, a));
  const Value z = eta * sqrt(0.5 * a);
  return upper ? 0.5 * erfc(z) + rest : 0.5 * erfc(-z) - rest;
}

Value incomplete_gamma(Value a, Value x, bool upper) {
  const auto regular = [&] {
    const Value near_peak = a > (Format(x).wide ? 1e5 : 200) && abs(x - a) < 0.3 * a;
    return choose(
        near_peak, [&] { return temme(a, x, upper); },
        [&] {
          const Value beyond = x > a && x > 1;
          const Value part =
              exp(log_gamma_density(a, x)) *
              choose(beyond, [&] { return upper_fraction(a, x); }, [&] { return lower_series(a, x); });
          return select(upper ? beyond : !beyond, part, 1 - part);
        });
  };
  const auto limit = [&] {
    const Value full = is_zero(a) || (!is_zero(x) && is_inf(x)), empty = is_zero(x) || is_inf(a);
    const Value undefined =
        less(a, 0) || less(x, 0) || (is_zero(a) && !less(0, x)) || (is_inf(a) && is_inf(x));
    const Value result = convert(upper ? !full : full, x.type());
    return select(undefined || !(full || empty), nan_like(x), result);
  };
  return choose(less(0, a) && less(0, x) && is_finite(a) && is_finite(x), regular, limit);
}

}  // namespace

Value lgamma(Value x) {
  const Value reflects = x <= -0.5, right = lgamma_right(select(reflects, -x, x));
  const Value result = choose(
      reflects, [&] { return -log(abs(sin(pi * (x - round(x))) * x) * (1 / pi)) - right; },
      [&] { return right; });
  return select(is_finite(x), result, abs(x));
}

Value digamma(Value x) {
  const Value reflects = less(x, 0);
  Variable y(select(reflects, 1 - x, x)), steps(like(x, 0));
  repeat([&] {
    break_unless(less(y, kAsymptotic));
    steps = steps + reciprocal(y);
    y = y + 1;
  });
  const Value inverse = reciprocal(y), square = inverse * inverse;
  const Value right = log(y) - fma(square, evaluate(kDigamma, 128 * square - 1), 0.5 * inverse) - steps;
  const auto left = [&] {
    return select(is_whole(x), nan_like(x), right - divide(pi, tan(pi * (x - round(x)))));
  };
  return choose(reflects, left, [&] { return right; });
}

// Like the CPU, this rounds pi x, and so is finite at the poles.
Value trigamma(Value x) {
  const Value reflects = less(x, 0.5), sine = sin(pi * x), y = select(reflects, 1 - x, x);
  const Value right = select(magnitude_below(y, 55), zeta_right(like(x, 2), y), reciprocal(y));
  return select(reflects, divide(pi * pi, sine * sine) - right, right);
}

Value zeta(Value x, Value q) { return in_double(reflected_zeta, x, q); }

Value log_gamma_density(Value a, Value x) {
  return choose(
      a < kAsymptotic, [&] { return a * log(x) - x - lgamma_right(a); },
      [&] {
        const Value bulk = a * log_minus_linear(divide(x - a, a), divide(x, a));
        return bulk + (0.5 * log(a) - kHalfLogTwoPi - stirling_rest(a));
      });
}

Value igamma(Value a, Value x) { return incomplete_gamma(a, x, false); }
Value igammac(Value a, Value x) { return incomplete_gamma(a, x, true); }

}  // namespace anygpu::math
