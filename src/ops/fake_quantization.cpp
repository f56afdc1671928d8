#include "ops/fake_quantization.h"

#include "ops/domain.h"

namespace anygpu::ops {
namespace {

// Levels inside a kernel. The scale and its inverse are float32 for any input.
struct Grid {
  Grid(Domain& each, const Levels& levels, DType dtype)
      : scale(each.element(levels.scale, DType::F32)),
        zero_point(each.element(levels.zero_point, math_dtype(dtype))),
        lowest(each.number(levels.lowest, dtype)),
        highest(each.number(levels.highest, dtype)) {}

  Value inverse() const { return cast(reciprocal(scale), lowest.type()); }
  // The order of adding and rounding decides ties.
  Value level(Value x, bool adds_first) const {
    return adds_first ? round(fma(x, inverse(), zero_point)) : zero_point + round(x * inverse());
  }
  Value holds(Value level) const { return less_equal(lowest, level) && less_equal(level, highest); }
  // NaN goes to the lowest level.
  Value clamped(Value level) const { return select(less(lowest, level), minimum(level, highest), lowest); }
  Value value_of(Value level) const { return (clamped(level) - zero_point) * cast(scale, lowest.type()); }

  Input scale, zero_point, lowest, highest;
};

// The CPU does the next two in float64, and symmetric ranges fall so near a tie that it matters.

// (most - least) / steps, rounded once.
Value step_between(Value least, Value most, Value steps) {
  const Extended width = exact_sum(maximum(most, -least), minimum(most, -least));
  const Value step = divide(width.high, steps);
  return step + divide(width.low - product_minus(step, steps, width.high), steps);
}

// The level nearest to `level - x / scale`.
Value level_of_zero(Value level, Value x, Value scale) {
  const Value steps = divide(x, scale), excess = product_minus(steps, scale, x);
  return select(abs(steps - round(steps)) == 0.5, round(level - steps + sign(excess) * 0.5),
                level - round(steps));
}

}  // namespace

void fake_quantize(const Output& out, const Output& inside, const Array& input, const Levels& levels,
                   const Array& enabled) {
  Domain each(out);
  const Input x = each.element(input), is_on = each.element(enabled.or_else(1, DType::Bool), DType::Bool);
  const Grid grid(each, levels, input.dtype);
  each.map({out, inside}, [=, adds_first = is_float(levels.zero_point.type())] {
    const Value level = grid.level(x, adds_first);
    return Values{select(is_on, grid.value_of(level), x), !is_on || grid.holds(level)};
  });
}

void fake_quantize_backward(const Output& of_input, const Output& of_scale, const Output& of_zero_point,
                            const Array& grad, const Array& input, const Levels& levels, double factor) {
  Domain each(of_input);
  const Input x = each.element(input), upstream = each.element(grad), gain = each.number(factor, input.dtype);
  const Grid grid(each, levels, input.dtype);
  each.map({of_input, of_scale, of_zero_point}, [=] {
    const Value level = grid.level(x, true), inside = grid.holds(level);
    return Values{upstream * convert(inside, x.type()),
                  select(inside, upstream * (grid.value_of(level) - x) * grid.inverse(),
                         upstream * (grid.clamped(level) - grid.zero_point)) *
                      gain,
                  select(inside, 0, -upstream * grid.scale * gain)};
  });
}

void observe(const Output& running, const Array& now, double share, const Array& enabled) {
  Domain each(running);
  const Input old = each.element(running), x = each.element(now, running.dtype),
              pace = each.number(share, running.dtype), is_on = each.element(enabled, DType::Bool);
  each.map({running}, [=] { return select(is_on, select(is_inf(old), x, old + pace * (x - old)), old); });
}

void choose_levels(const Output& scale, const Output& zero_point, const ObservedRange& range, int64_t lowest,
                   int64_t highest, const Array& enabled) {
  constexpr DType kReal = DType::F32;
  constexpr double kSmallestScale = 6.1e-5, kScaleOfNoRange = 0.1;
  Domain each(scale);
  const Input old_scale = each.element(scale, kReal), old_zero = each.element(zero_point, kReal),
              seen_least = each.element(range.least, kReal), seen_most = each.element(range.most, kReal),
              first = each.number(lowest, kReal), last = each.number(highest, kReal),
              half = each.number((highest - lowest) / 2, kReal),
              wants_symmetry = each.flag(range.is_symmetric), is_on = each.element(enabled, DType::Bool);
  each.map({scale, zero_point}, [=] {
    const Value is_symmetric = wants_symmetry && less(seen_least, 0) && less(0, seen_most),
                unit = maximum(divide(-seen_least, half + 1), divide(seen_most, half)),
                least = select(is_symmetric, unit * -(half + 1), minimum(seen_least, 0)),
                most = select(is_symmetric, unit * half, maximum(seen_most, 0));
    const Value steps = last - first, exact = step_between(least, most, steps),
                needed = select(is_inf(reciprocal(exact)), kScaleOfNoRange, exact),
                step = maximum(needed, kSmallestScale);
    // A range that is too narrow for the smallest scale is widened.
    const Value growth = divide(step, needed), bottom = least * growth, top = most * growth;
    const Value zero = select(abs(first) + divide(abs(bottom), step) < abs(last) + divide(top, step),
                              level_of_zero(first, bottom, step), level_of_zero(last, top, step));
    const Value chosen =
        select(is_symmetric, round((first + last) * 0.5), minimum(maximum(zero, first), last));
    return Values{select(is_on, step, old_scale), select(is_on, chosen, old_zero)};
  });
}

}  // namespace anygpu::ops
