#include "ops/resampling.h"
#include "ops/taps.h"

namespace anygpu::ops {
namespace {

// Along one axis, in signed numbers.
struct Margins {
  Taps source(Value output, bool reflects) const {
    const auto magnitude = [](Value n) { return max(n, -n); };
    const Value from = bitcast(output, Type::I32) - before;
    return {.listed = {{bitcast(reflects ? last - magnitude(last - magnitude(from)) : min(max(from, 0), last),
                                Type::U32)}}};
  }

  // An input and its mirror images before and after it, less those that a negative margin cuts off.
  Taps reflections(Value input) const {
    const Value index = bitcast(input, Type::I32), own = before + index, left = before - index,
                right = own + 2 * (last - index);
    const auto exists = [&](Value output) { return output >= 0 && output < outputs; };
    const Value has_left = index > 0 && exists(left), has_right = index < last && exists(right);
    const Value skipped = select(has_left, 0, select(exists(own), u32(1), 2));
    return {convert(has_left, Type::U32) + convert(exists(own), Type::U32) + convert(has_right, Type::U32),
            [=](Value i) {
              return Tap{
                  bitcast(select(i + skipped == 0, left, select(i + skipped == 1, own, right)), Type::U32)};
            }};
  }

  Taps replicas(Value input) const {
    const auto clamped = [&](Value output) { return bitcast(min(max(output, 0), outputs), Type::U32); };
    const Value index = bitcast(input, Type::I32), own = before + index;
    const Value first = clamped(select(index == 0, 0, own)),
                end = clamped(select(index == last, outputs, own + 1));
    return {end - first, [=](Value i) { return Tap{first + i}; }};
  }

  Input before, last, outputs;
};

}  // namespace

void pad(const Output& out, const Array& source, const Dims& before, bool reflects, bool is_gradient) {
  Resampling each(out);
  for (int64_t i = 0, axis = -std::ssize(before); axis < 0; ++i, ++axis) {
    const int64_t inputs = (is_gradient ? out : source).size(axis),
                  outputs = (is_gradient ? source : out).size(axis), after = outputs - inputs - before[i];
    expect(inputs + std::abs(before[i]) + std::abs(after) <= INT32_MAX,
           "it takes padded axes of under 2^31 elements");
    const Margins margins = {each.number(before[i], DType::I32), each.number(inputs - 1, DType::I32),
                             each.number(outputs, DType::I32)};
    const auto find = [=](Value place) {
      if (!is_gradient) return margins.source(place, reflects);
      return reflects ? margins.reflections(place) : margins.replicas(place);
    };
    TapRule& rule = each.rules.emplace_back(find, is_gradient && reflects ? 3 : 1);
    if (is_gradient && !reflects)
      rule.most_at_ends = inputs == 1 ? outputs : std::min(std::max(before[i], after) + 1, outputs);
  }
  each.sum(source);
}

}  // namespace anygpu::ops
