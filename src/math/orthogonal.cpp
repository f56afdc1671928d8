
#include "math/special.h"

namespace anygpu::math {
namespace {

// A degree comes from data, and a thread's loop cannot be cut for the watchdog. So higher ones have formulas.
constexpr double kMostSteps = 1 << 15;

// Makes the term k + 1 from k and the two terms before.
using Rule = std::function<Value(Value k, Value current, Value previous)>;

// Term n of a recurrence that starts with 1 and `first`.
Value recur(Value n, Value first, const Rule& rule) {
  Variable previous(like(n, 1)), current(first), k(u32(1));
  const Value end = convert(max(n, 0), Type::U32);
  repeat([&] {
    break_unless(k < end && !is_nan(current));
    const Value next = rule(convert(k, n.type()), current, previous);
    previous = Value(current);
    current = next;
    k = k + 1;
  });
  return select(end == 0, 1, current);
}

// A degree that no 64-bit integer holds is negative on the CPU.
Value for_degree(Value degree, const std::function<Value(Value)>& evaluate) {
  const Value n = trunc(degree);
  return choose(
      magnitude_below(n, 63) && !less(n, 0), [&] { return evaluate(n); }, [&] { return like(n, 0); });
}

Value alternating(Value n, Value magnitude) { return negate_if(!equal(trunc(0.5 * n), 0.5 * n), magnitude); }

Value chebyshev_by_angle(Chebyshev kind, Value angle, Value n) {
  switch (kind) {
    case Chebyshev::T: return cos(n * angle);
    case Chebyshev::U: return divide(sin((n + 1) * angle), sin(angle));
    case Chebyshev::V: return divide(cos((n + 0.5) * angle), cos(0.5 * angle));
    default: return divide(sin((n + 0.5) * angle), sin(0.5 * angle));
  }
}

// Two steps after it overflows, a recurrence has subtracted infinities.
Value nan_on_overflow(Value x) { return select(is_finite(x), x, nan_like(x)); }

// For |t| > 1. Mirroring t swaps the third and the fourth kind.
Value chebyshev_outside(Chebyshev kind, Value t, Value n) {
  const Value angle = acosh(abs(t));
  const auto magnitude = [&] {
    if (kind == Chebyshev::T) return cosh(n * angle);
    if (kind == Chebyshev::U) return divide(sinh((n + 1) * angle), sinh(angle));
    const Value rise = exp((n + 0.5) * angle), fall = reciprocal(rise);
    return 0.5 * select(kind == Chebyshev::V ? t > 0 : t < 0, divide(rise + fall, cosh(0.5 * angle)),
                        divide(-expm1(-(n + n + 1) * angle) * rise, sinh(0.5 * angle)));
  }();
  return nan_on_overflow(select(t < 0, alternating(n, magnitude), magnitude));
}

// J0(z) + weight * J1(z) where a polynomial oscillates, and the same with I0 and I1 where it grows.
Value bessel_terms(Value oscillates, Value z, Value weight) {
  return choose(
      oscillates, [&] { return fma(weight, bessel_j(1, z), bessel_j(0, z)); },
      [&] { return fma(weight, bessel_i(1, z, false), bessel_i(0, z, false)); });
}

// Szego's expansion, for |x| other than 1. The next term is of relative size 1 / n^2.
Value legendre_of_high_degree(Value x, Value n) {
  const Value size = abs(x), inside = size < 1, order = n + 0.5;
  const Value angle = select(inside, acos(size), acosh(size)), sine = sqrt(abs((1 - size) * (1 + size)));
  const Value weight = divide(divide(size, sine) - reciprocal(angle), 8 * order);
  const Value value = sqrt(divide(angle, sine)) * bessel_terms(inside, order * angle, weight);
  return select(x < 0, alternating(n, value), value);
}

// Erdelyi's expansion, for x other than 0. The result overflows long before x / n is large.
Value laguerre_of_high_degree(Value x, Value n) {
  const Value order = 4 * n + 2, positive = !sign_bit(x), t = divide(x, order);
  const Value root = sqrt(abs(x)) * rsqrt(order), chord = root * sqrt(1 - t);
  const Value phase = 0.5 * (chord + select(positive, asin(root), asinh(root))), z = order * phase;
  return exp(0.5 * x) * sqrt(divide(phase, chord)) * bessel_terms(positive, z, divide(-t, 6 * z));
}

// Term n by `rule`, or by `formula` for a high degree.
Value recur_or_expand(Value x, Value n, Value first, const Rule& rule, Value (*formula)(Value, Value)) {
  return choose(
      n > kMostSteps, [&] { return nan_on_overflow(in_double(formula, x, n)); },
      [&] { return recur(n, first, rule); });
}

}  // namespace

Value chebyshev(Chebyshev kind, bool shifted, Value x, Value degree) {
  const auto row = static_cast<size_t>(kind);
  // The degrees above which the CPU turns to the trigonometric form.
  const int longest = (shifted ? std::array{6, 6, 6, 4} : std::array{6, 8, 8, 8})[row];
  const Value t = shifted ? x + x - 1 : x;
  return for_degree(degree, [&](Value n) {
    const auto at_end = [&] {
      const Value one = like(n, 1), odd = n + n + 1;
      return select(t > 0, std::array{one, n + 1, one, odd}[row],
                    alternating(n, std::array{one, n + 1, odd, one}[row]));
    };
    const auto stepwise = [&] {
      return recur(n, std::array{t, t + t, t + t - 1, t + t + 1}[row],
                   [&](Value, Value current, Value previous) { return (t + t) * current - previous; });
    };
    const auto by_no_angle = [&] {
      return choose(n > kMostSteps, [&] { return chebyshev_outside(kind, t, n); }, stepwise);
    };
    return choose(equal(abs(t), 1), at_end, [&] {
      return choose(
          n > longest && less(abs(t), 1), [&] { return chebyshev_by_angle(kind, acos(t), n); }, by_no_angle);
    });
  });
}

Value hermite(bool physicists, Value x, Value degree) {
  const double factor = physicists ? 2 : 1;
  return for_degree(degree, [&](Value n) {
    const auto stepwise = [&] {
      return recur(n, factor * x, [&](Value k, Value current, Value previous) {
        return factor * x * current - factor * k * previous;
      });
    };
    return choose(n > (Format(x).wide ? 512 : 128), [&] { return nan_like(x); }, stepwise);
  });
}

Value laguerre(Value x, Value degree) {
  const auto rule = [&](Value k, Value current, Value previous) {
    return divide((k + k + (1 - x)) * current - k * previous, k + 1);
  };
  return for_degree(degree, [&](Value n) {
    return recur_or_expand(x, select(is_zero(x), 0, n), 1 - x, rule, laguerre_of_high_degree);
  });
}

Value legendre(Value x, Value degree) {
  const auto rule = [&](Value k, Value current, Value previous) {
    return divide((k + k + 1) * x * current - k * previous, k + 1);
  };
  return for_degree(degree, [&](Value n) {
    const Value at_end = equal(abs(x), 1);
    const Value inside = recur_or_expand(x, select(at_end, 0, n), x, rule, legendre_of_high_degree);
    return select(at_end && x < 0, alternating(n, inside), inside);
  });
}

}  // namespace anygpu::math
