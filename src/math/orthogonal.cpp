#include "math/orthogonal.h"

#include "math/arithmetic.h"
#include "math/trigonometric.h"

namespace anygpu::math {
namespace {

// Makes the term k + 1 from k and the two terms before.
using Rule = std::function<Value(Value k, Value current, Value previous)>;

// Term n of a recurrence that starts with 1 and `first`.
Value recur(Value n, Value first, const Rule& rule) {
  Variable previous(like(n, 1)), current(first), k(u32(1));
  const Value end = convert(min(max(n, 0), 0x1p31), Type::U32);
  loop_while([&] { return k < end && !is_nan(current); },
             [&] {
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
    return choose(equal(abs(t), 1), at_end, [&] {
      return choose(
          n > longest && less(abs(t), 1), [&] { return chebyshev_by_angle(kind, acos(t), n); }, stepwise);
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
  return for_degree(degree, [&](Value n) {
    return recur(select(is_zero(x), 0, n), 1 - x, [&](Value k, Value current, Value previous) {
      return divide((k + k + (1 - x)) * current - k * previous, k + 1);
    });
  });
}

Value legendre(Value x, Value degree) {
  return for_degree(degree, [&](Value n) {
    const Value at_end = equal(abs(x), 1);
    const Value inside = recur(select(at_end, 0, n), x, [&](Value k, Value current, Value previous) {
      return divide((k + k + 1) * x * current - k * previous, k + 1);
    });
    return select(at_end && x < 0, alternating(n, inside), inside);
  });
}

}  // namespace anygpu::math
