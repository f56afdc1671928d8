#include "ops/reductions.h"

// Reductions that measure size and spread: vector norms, variance and standard deviation.
namespace anygpu::ops {
namespace {

Value squared_length(Value x) { return is_complex(x.type()) ? real(x) * real(x) + imag(x) * imag(x) : x * x; }

// Each square is rounded to whole units, as the CPU's subnormal is.
Value squared_length_in_units(Value x) {
  if (is_complex(x.type())) return squared_length_in_units(real(x)) + squared_length_in_units(imag(x));
  return native_round(product_in_units(x, x));
}

// A norm's terms are summed twice in one pass: as they are, and in units, for when a GPU has flushed them.
Values both_ways(Value term) { return {term, to_units(term)}; }
Value gradual_total(Value plain, Value units) {
  return choose(
      is_tiny(plain), [&] { return scale(units, constant(Type::I32, -Format(plain).unit_bits())); },
      [&] { return plain; });
}

// A power of two that brings a row's size near 1, and before it a rough mean of the row so scaled.
Values centre_and_scale(Value total, Value half_size, Value count) {
  const Values totals = parts(total), sizes = parts(half_size);
  const Value largest = maximum(sizes.front(), sizes.back());
  const int limit = Format(largest).bias - 1;
  const Value scale = power_of_two(-max(min(decompose(largest).exponent, limit), -limit), largest.type());
  Values centre;
  for (size_t i = 0; i < totals.size(); ++i) {
    const Value overflowed = is_finite(sizes[i]) && !is_finite(totals[i]);
    centre.push_back(
        select(overflowed, copysign(sizes[i] * scale * 2, totals[i]), divide(totals[i], count) * scale));
  }
  return {from_parts(total.type(), centre), scale};
}

}  // namespace

Moments corrected_moments(Value centre, Value squares, Value drift, Value share) {
  const double ulp = std::ldexp(1.0, -Format(squares).fraction_bits);
  const Value shift = drift * share,
              explained = is_complex(drift.type()) ? squared_length(drift) * share : drift * shift;
  // A drift within the deviations' rounding says nothing, and nor does a rest within that of the squares.
  const Value is_signal = is_finite(drift) && squares * (4 * ulp * ulp) <= explained;
  const Value rest = squares - explained;
  return {select(is_signal, centre + shift, centre),
          select(is_finite(squares), select(rest > squares * (64 * ulp), rest, 0), squares)};
}

// Two passes, since one loses precision when the mean is large. The CPU's float64 keeps the squares of huge
// and tiny values in range; here the second pass scales them.
void variance(const Output& out, const Output& mean, const Array& input, AxisSet axes, double freedom,
              bool root) {
  const int64_t length = input.count_along(axes);
  const Reducer sums = {Fold::Sum, input.type(), 2};
  Rows row(input, axes);
  const Input x = row.element(input), count = row.number(length, out.dtype),
              share = row.number(1 / std::max(static_cast<double>(length), 1.0), out.dtype),
              divisor = row.number(freedom, out.dtype);
  // Half the mean magnitude cannot overflow.
  const auto size_terms = [=] {
    const Value size = is_complex(x.type()) ? complex(abs(real(x)), abs(imag(x))) : abs(x);
    return Values{x, size * (share * 0.5)};
  };
  const auto [centre, scale] = row.fold<2>(size_terms, sums, [=](Value total, Value half_size) {
    return centre_and_scale(total, half_size, count);
  });
  const auto deviation_terms = [=] {
    const Value deviation = is_complex(x.type()) ? x * real(scale) - centre : fma(x, scale, -centre);
    return Values{convert(squared_length(deviation), x.type()), deviation};
  };
  const auto [spread, average] = row.fold<2>(deviation_terms, sums, [=](Value squares, Value drift) {
    const Moments moments = corrected_moments(centre, real(squares), drift, share);
    const Value unit = reciprocal(real(scale)), scaled = divide(moments.squares, divisor);
    const Value exponent = decompose(unit).exponent;
    return Values{root ? math::scale(sqrt(scaled), exponent) : math::scale(scaled, 2 * exponent),
                  moments.mean * unit};
  });
  row.keep(spread, out);
  row.keep(average, mean);
  row.run();
}

void norm(const Output& out, const Dims& shape, const Array& input, double order, AxisSet axes,
          const Array& origin) {
  const DType complex_dtype = out.dtype == DType::F64   ? DType::C128
                              : out.dtype == DType::F16 ? DType::C32
                                                        : DType::C64;
  Domain each(out.launcher(), shape);
  const Input element = each.element(input, is_complex(input.type()) ? complex_dtype : out.dtype),
              from = origin.exists() ? each.element(origin) : Input();
  const auto x = [=]() -> Value { return from.exists() ? element - from : element; };
  const auto fold = [&](Fold kind, const Function& term) {
    each.reduce(axes, {out}, term, {kind, out.type()});
  };
  const auto sum_both_ways = [&](const Function& terms, const Expression& finish) {
    each.reduce(axes, {out}, terms, {Fold::Sum, out.type(), 2}, finish);
  };
  const auto length = [=] { return abs(x()); };
  if (order == 0) return fold(Fold::Sum, [=] { return convert(!is_zero(x()), real_type(element.type())); });
  if (order == 1 || product(without_axes(shape, ~axes)) == 1)
    return sum_both_ways([=] { return both_ways(length()); }, {gradual_total, {}});
  if (order == 2) {
    return sum_both_ways([=] { return Values{squared_length(x()), squared_length_in_units(x())}; },
                         {[](Value plain, Value units) { return sqrt(gradual_total(plain, units)); }, {}});
  }
  if (std::isinf(order))
    return fold(product(shape) == 0 ? Fold::Sum : order > 0 ? Fold::Max : Fold::Min, length);
  Domain last(out);
  const Input power = each.number(order, out.dtype), inverse = last.number(1 / order, out.dtype);
  sum_both_ways([=] { return both_ways(pow(length(), power)); }, last.with([=](Value plain, Value units) {
    return pow(gradual_total(plain, units), inverse);
  }));
}

void renorm(const Output& out, const Array& input, double order, AxisSet axes, const Operand& limit) {
  const Array norms = empty(out.launcher(), without_axes(input.shape, axes), real_math_dtype(input.dtype));
  norm(norms, input.shape, input, order, axes);
  Domain each(out);
  const Input x = each.element(input), length = each.element(norms), most = each.add(limit);
  each.map({out}, [=] { return x * select(less(most, length), divide(most, length + 1e-7), 1); });
}

}  // namespace anygpu::ops
