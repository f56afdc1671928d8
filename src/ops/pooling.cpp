#include "ops/resampling.h"
#include "ops/taps.h"

namespace anygpu::ops {
namespace {

constexpr const char* kTooLong = "it takes padded axes and windows of under 2^31 elements";

// Division as a multiplication.
struct Step {
  Step() = default;
  Step(Domain& each, int64_t size) : size(each.word(size)), inverse(each.word(UINT32_MAX / size)) {}

  Quotient into(Value n) const { return settle(mul_high(n, inverse), n, size); }

  Input size, inverse;
};

// Multiplication by a fraction, though the product with its numerator may not fit in a word.
struct Fraction {
  Fraction(Domain& each, int64_t numerator, int64_t denominator) {
    denominator = std::max<int64_t>(denominator, 1);
    expect(std::max(numerator, denominator) <= INT32_MAX, kTooLong);
    above = each.word(numerator);
    below = each.word(denominator);
    whole = each.word(numerator / denominator);
    part = each.word((numerator % denominator << 32) / denominator);
  }

  Quotient of(Value n) const { return settle(n * whole + mul_high(n, part), n * above, below); }
  // The first and the number of the places that [n, n + 1) touches when scaled.
  std::pair<Value, Value> cover(Value n) const {
    const Quotient first = of(n), end = of(n + 1);
    return {first.whole, select(end.rest == 0, end.whole, end.whole + 1) - first.whole};
  }

  Input above, below, whole, part;
};

Value excess(Value a, Value b) { return max(a, b) - b; }

int64_t extent_of(const Sliding& windows) { return (windows.size - 1) * windows.dilation + 1; }

// Places count from the start of the padding, so that none is negative.
struct Frame {
  Frame(Domain& each, const Sliding& windows, int64_t inputs) {
    const int64_t padded = inputs + 2 * windows.padding,
                  margin = windows.length_counts_padding ? 0 : windows.padding;
    expect(std::min({windows.size + 1, windows.stride, windows.padding + 1, windows.dilation}) > 0,
           "a window is invalid");
    expect(std::max({windows.size, windows.stride, windows.padding, windows.dilation}) <= INT32_MAX &&
               std::max(padded, extent_of(windows)) <= INT32_MAX,
           kTooLong);
    padding = each.word(windows.padding);
    extent = each.word(extent_of(windows));
    low = each.word(margin);
    high = each.word(padded - margin);
  }

  Value length(Value start) const { return min(start + extent, high) - max(start, low); }

  Input padding, extent, low, high;
};

// What each window holds.
TapRule contents(Domain& each, const Sliding& windows, int64_t inputs) {
  const auto find = [frame = Frame(each, windows, inputs), stride = each.word(windows.stride),
                     limit = each.word(inputs + windows.padding),
                     dilation = windows.dilation > 1 ? Step(each, windows.dilation) : Step()](Value place) {
    const Value start = place * stride, end = min(start + frame.extent, limit);
    Value first = max(start, frame.padding), step = u32(1), count = excess(end, first);
    if (dilation.size.exists()) {
      const auto steps_over = [&](Value distance) {
        return dilation.into(distance + dilation.size - 1).whole;
      };
      step = dilation.size;
      first = start + steps_over(first - start) * step;
      count = steps_over(excess(end, first));
    }
    first = first - frame.padding;
    return Taps{count, [=](Value i) { return Tap{first + i * step}; }, frame.length(start)};
  };
  return {find, std::min(windows.size, ceil_div(inputs, windows.dilation))};
}

// The first and the number of the n below `count` with 0 <= place - n * step < extent.
std::pair<Value, Value> multiples_near(Value place, const Step& step, Value extent, Value count) {
  const Value first = step.into(excess(place + step.size, extent)).whole;
  return {first, excess(min(step.into(place).whole + 1, count), first)};
}

// Which of `count` windows hold each input. `inner_stride` is the source's, along the places within a window.
TapRule holders(Domain& each, const Sliding& windows, int64_t inputs, int64_t count,
                std::optional<int64_t> inner_stride = {}) {
  const Frame frame(each, windows, inputs);
  const bool by_windows = windows.stride >= windows.dilation;
  const int64_t longest = std::max(windows.stride, windows.dilation),
                tries = by_windows ? count : windows.size,
                span =
                    by_windows ? extent_of(windows) : std::max<int64_t>((count - 1) * windows.stride + 1, 0),
                most = std::min(tries, ceil_div(span, longest));
  expect(span <= INT32_MAX, kTooLong);
  const Step longer(each, longest);
  const Input tried = each.word(tries), inner = inner_stride ? each.word(*inner_stride) : Input();
  const auto shift = [=](Value within) { return inner.exists() ? within * inner : 0; };
  const auto find_plain = [=](Value place) {
    const Value padded = place + frame.padding;
    const auto near = multiples_near(padded, longer, frame.extent, tried);
    return Taps{near.second, [=](Value i) {
                  const Value window = near.first + i, start = window * longer.size;
                  return Tap{.from = window, .length = frame.length(start), .shift = shift(padded - start)};
                }};
  };
  if (windows.dilation == 1) return {find_plain, most};
  // Solves window * stride + tap * dilation = place, by trying the multiples of the longer step.
  const auto find_dilated = [=, shorter = Step(each, std::min(windows.stride, windows.dilation)),
                             reach = each.word(span), tries_windows = each.flag(by_windows)](Value place) {
    const Value padded = place + frame.padding;
    const auto near = multiples_near(padded, longer, reach, tried);
    return Taps{near.second, [=](Value i) {
                  const Value n = near.first + i;
                  const Quotient other = shorter.into(padded - n * longer.size);
                  return Tap{.from = select(tries_windows, n, other.whole),
                             .shift = shift(select(tries_windows, other.whole, n)),
                             .counts = other.rest == 0};
                }};
  };
  return {find_dilated, most};
}

// The most places that [n, n + 1) touches when scaled by above / below.
int64_t longest_cover(int64_t above, int64_t below) {
  if (below == 0 || above == 0) return 0;
  return ceil_div(above + below - std::gcd(above, below), below);
}

TapRule adaptive_contents(Domain& each, int64_t inputs, int64_t count) {
  const auto find = [to_inputs = Fraction(each, inputs, count)](Value place) {
    const auto window = to_inputs.cover(place);
    return Taps{window.second, [=](Value i) { return Tap{window.first + i}; }, window.second};
  };
  return {find, longest_cover(inputs, count)};
}

TapRule adaptive_holders(Domain& each, int64_t inputs, int64_t count) {
  const auto find = [to_windows = Fraction(each, count, inputs),
                     to_inputs = Fraction(each, inputs, count)](Value place) {
    const auto near = to_windows.cover(place);
    return Taps{near.second, [=](Value i) {
                  return Tap{.from = near.first + i, .length = to_inputs.cover(near.first + i).second};
                }};
  };
  return {find, longest_cover(count, inputs)};
}

Resampling pooling(const Output& out, const Array& source, const Windows& windows, bool is_gradient) {
  Resampling each(out);
  for (int64_t i = 0; i < windows.axes; ++i) {
    const int64_t own = out.size(i - windows.axes), other = source.size(i - windows.axes);
    if (windows.sliding.empty()) {
      each.rules.push_back(is_gradient ? adaptive_holders(each, own, other)
                                       : adaptive_contents(each, other, own));
    } else {
      each.rules.push_back(is_gradient ? holders(each, windows.sliding[i], own, other)
                                       : contents(each, windows.sliding[i], other));
    }
  }
  return each;
}

}  // namespace

void average_pool(const Output& out, const Array& source, const Windows& windows,
                  std::optional<int64_t> divisor, bool is_gradient) {
  using enum Division::By;
  const Division::By by = divisor ? Number : windows.sliding.empty() ? EachLength : Volume;
  pooling(out, source, windows, is_gradient).sum(source, {by, is_gradient, divisor.value_or(1)});
}

void max_pool(const Output& out, const Output& indices, const Array& input, const Windows& windows) {
  pooling(out, input, windows, false).find_largest(indices, input);
}

void max_pool_backward(const Output& out, const Array& grad, const Array& indices, const Windows& windows) {
  pooling(out, grad, windows, true).sum_chosen(grad, indices);
}

void fractional_max_pool(const Output& out, const Output& indices, const Array& input, const Dims& sizes,
                         const std::vector<Array>& samples) {
  Resampling each(out);
  for (int64_t i = 0, axis = -std::ssize(sizes); axis < 0; ++i, ++axis) {
    const auto find = [stored = input.dtype, sample = each.element(samples[i]),
                       count = each.word(out.size(axis)), length = each.word(sizes[i]),
                       room = each.word(input.size(axis) - sizes[i])](Value place) {
      const auto rounded = [&](Value x) { return round_to(stored, x); };
      const auto real = [&](Value n) { return rounded(convert(n, sample.type())); };
      const Value step = rounded(divide(real(room), real(count - 1)));
      const Value start =
          trunc(rounded(rounded(real(place) + sample) * step)) - trunc(rounded(sample * step));
      const Value first = select(place == count - 1, room, min(convert(max(start, 0), Type::U32), room));
      return Taps{length, [=](Value tap) { return Tap{first + tap}; }};
    };
    each.rules.emplace_back(find, sizes[i]);
  }
  each.find_largest(indices, input);
}

void im2col(const Output& columns, const Array& image, const Windows& windows) {
  struct Limit {
    Input place, size;
  };
  const int64_t leading = image.rank() - windows.axes;
  Domain each(columns);
  const Input offset = each.leading_offset(image, leading);
  Few<Limit, 3> limits;
  for (int64_t axis = leading; axis < image.rank(); ++axis) {
    const Sliding& sliding = windows.sliding[axis - leading];
    Dims steps(columns.rank(), 0);
    View& walk = each.operands[0].view;
    walk.strides[axis] = (steps[axis] = sliding.dilation) * image.stride(axis);
    walk.strides[axis + windows.axes] = (steps[axis + windows.axes] = sliding.stride) * image.stride(axis);
    walk.offset -= sliding.padding * image.stride(axis);
    limits.push_back({each.position(steps, -sliding.padding), each.word(image.size(axis))});
  }
  each.map({columns}, [=, pixels = each.table(image)] {
    Value inside = constant(Type::Bool, 1);
    for (const auto& [place, size] : limits) inside = inside && place < size;
    return choose(inside, [&] { return pixels.load(offset); }, [&] { return constant(pixels.type(), 0); });
  });
}

void col2im(const Output& image, const Array& columns, const Windows& windows) {
  Resampling each(image);
  for (int64_t i = 0, axis = image.rank() - windows.axes; i < windows.axes; ++i, ++axis)
    each.rules.push_back(holders(each, windows.sliding[i], image.size(axis), columns.size(axis),
                                 columns.stride(axis + windows.axes)));
  each.sum(columns);
}

}  // namespace anygpu::ops
