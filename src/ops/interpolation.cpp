
#include "lang/trace.h"
#include "ops/resampling.h"
#include "ops/taps.h"

namespace anygpu::ops {
namespace {

// Rounds once on any GPU, as the CPU's vector kernels do.
Value fused(Value a, Value b, Value c) {
  if (target().has(kFma)) return fma(a, b, c);
  const Extended product = exact_product(a, b), sum = exact_sum(product.high, c);
  return sum.high + (sum.low + product.low);
}

// ratio * (place + 0.5), though that sum may not be a float. The bits that a float would drop are masked off,
// since compilers remove a conversion there and back.
Value centre_of(Value place, Value ratio) {
  Value dropped = place >> 24;
  for (const int shift : {1, 2, 4}) dropped = dropped | dropped >> shift;
  return fused(ratio, convert(place & ~dropped, ratio.type()),
               ratio * (convert(place & dropped, ratio.type()) + 0.5));
}

Value to_index(Value whole) { return convert(max(min(whole, 0x7fffff80), -0x7fffff80), Type::I32); }
Value as_word(Value index) { return bitcast(index, Type::U32); }

// The cubic convolution kernel, at a distance of at most 1 and of 1 to 2.
Value cubic_near(Value x, double a) { return fma(fma(x, a + 2, -(a + 3)) * x, x, 1); }
Value cubic_far(Value x, double a) { return fma(fma(fma(x, a, -5 * a), x, 8 * a), x, -4 * a); }

// Inverts a rounded form of ratio * output + bias. Solving the line leaves a few candidates, usually two, and
// the rounded form itself decides among them.
class Search {
 public:
  struct Range {
    Range(const Resizing& resizing, double largest_bias)
        : outputs(static_cast<double>(resizing.outputs)),
          inverse(std::min(1 / resizing.ratio, 0x1p60)),
          slack(std::min(0x1p-20 * (outputs + (largest_bias + 1) * inverse), 2 * outputs)) {}

    // The most outputs that fall within `span` inputs.
    double most_within(double span) const { return std::min(span * inverse + 2 * slack + 1, outputs); }

    double outputs, inverse, slack;
  };

  Search(Domain& each, const Range& range, bool is_needed = true)
      : outputs(each.word(static_cast<int64_t>(range.outputs))),
        step_(each.word(is_needed ? std::bit_floor(static_cast<uint32_t>(
                                        std::min(std::ceil(2 * range.slack), range.outputs)))
                                  : 0)),
        inverse_(each.number(range.inverse, DType::F32)),
        slack_(each.number(range.slack, DType::F32)) {}

  // For each i, the first output that is not `is_short(i, output)`, near where ratio * output is `levels[i]`.
  Values firsts(const Values& levels, const std::function<Value(size_t, Value)>& is_short) const {
    Values lowest;
    for (const Value level : levels) {
      const Value guess = min(convert(level, Type::F32) * inverse_, convert(outputs, Type::F32));
      lowest.push_back(convert(max(-native_floor(slack_ - guess), 0), Type::U32));
    }
    Variables found(lowest);
    Variable step(step_);
    repeat([&] {
      break_unless(step > 0);
      for (size_t i = 0; i < levels.size(); ++i) {
        const Value next = found[i] + step;
        found[i] = select(next <= outputs && is_short(i, next - 1), next, found[i]);
      }
      step = step >> 1;
    });
    return found;
  }

  Input outputs;

 private:
  Input step_, inverse_, slack_;
};

// Where an output lies among the inputs.
enum class Placing : uint8_t { Corner, Centre, Shifted, ShiftedUnfused, ShiftedBack };

// A filter of 1, 2 or 4 taps around an output's place. Taps beyond the edge take the input at the edge.
struct Stencil {
  static Placing placing_of(const Resizing& resizing, bool is_gradient) {
    if (resizing.filter == Filter::NearestExact)
      return resizing.rounds ? Placing::ShiftedBack : Placing::Centre;
    if (resizing.filter == Filter::Nearest || resizing.aligns_corners) return Placing::Corner;
    // The CPU has no vector kernel for this gradient, and so no fma.
    return !resizing.fuses || (is_gradient && resizing.filter == Filter::Cubic) ? Placing::ShiftedUnfused
                                                                                : Placing::Shifted;
  }

  Stencil(Domain& each, const Resizing& resizing, bool is_gradient)
      : width(resizing.filter == Filter::Cubic ? 4 : 1 + (resizing.filter == Filter::Linear)),
        lead(width / 4),
        placing(placing_of(resizing, is_gradient)),
        ratio(each.number(resizing.ratio, resizing.precision)),
        last(each.number(resizing.inputs - 1, DType::I32)),
        repeats(each.word(resizing.repeats)) {}

  Value place_of(Value output) const {
    if (placing == Placing::Centre) return centre_of(output, ratio);
    const Value x = convert(output, ratio.type());
    if (placing == Placing::Corner) return ratio * x;
    const Value shifted =
        placing == Placing::ShiftedUnfused ? ratio * (x + 0.5) - 0.5 : fused(ratio, x + 0.5, like(x, -0.5));
    if (placing == Placing::ShiftedBack) return shifted + 0.5;
    return width == 2 ? max(shifted, 0) : shifted;
  }

  // The CPU takes even a double's floor as a float.
  Value whole_of(Value place) const { return min(to_index(native_floor(convert(place, Type::F32))), last); }

  Value fraction_of(Value place) const {
    const Value fraction = min(max(place - convert(whole_of(place), place.type()), 0), 1);
    return select(repeats == 0, fraction, 0);
  }

  Value weight(Value tap, Value fraction) const {
    if (width == 1) return 1;
    if (width == 2) return select(tap == 0, 1 - fraction, fraction);
    const Value distance = select(tap < 2, fraction, 1 - fraction);
    return select(tap - 1 < 2, cubic_near(distance, -0.75), cubic_far(distance + 1, -0.75));
  }

  uint8_t width, lead;
  Placing placing;
  Input ratio, last, repeats;
};

Taps find_sources(const Stencil& stencil, Value output) {
  const Value place = stencil.place_of(output), whole = stencil.whole_of(place),
              fraction = stencil.fraction_of(place);
  Taps taps;
  for (int tap = 0; tap < stencil.width; ++tap) {
    const Value from = as_word(min(max(whole + (tap - stencil.lead), 0), stencil.last));
    taps.listed.push_back({select(stencil.repeats == 0, from, output >> (stencil.repeats >> 1)),
                           stencil.weight(u32(tap), fraction)});
  }
  return taps;
}

// Each tap of the stencil brings a run of outputs to this input. The runs are visited in turn, so at an edge,
// where they overlap, an output counts once for each tap, as on the CPU.
Taps find_readers(const Stencil& stencil, const Search& search, Value bias, Value input) {
  const Value index = bitcast(input, Type::I32);
  Values wholes, levels;
  for (int i = 0; i <= stencil.width; ++i) {
    wholes.push_back(index + (stencil.lead + 1 - i));
    levels.push_back(convert(wholes.back(), Type::F32) - bias);
  }
  Values bounds = search.firsts(
      levels, [&](size_t i, Value output) { return stencil.whole_of(stencil.place_of(output)) < wholes[i]; });
  for (size_t i = 0; i < bounds.size(); ++i)
    bounds[i] =
        select(wholes[i] <= -stencil.lead, 0, select(wholes[i] > stencil.last, search.outputs, bounds[i]));

  struct Run {
    Value tap, start, first;
  };
  std::vector<Run> runs;
  Value count = u32(0);
  for (int tap = stencil.width - 1; tap >= 0; --tap) {
    const Value first = select(index == 0, 0, bounds[tap + 1]),
                end = select(index == stencil.last, search.outputs, bounds[tap]);
    runs.push_back({u32(tap), count, select(stencil.repeats == 0, first, input * stencil.repeats)});
    count = count + select(stencil.repeats == 0, max(end, first) - first, stencil.repeats);
  }
  return {count, [=](Value i) {
            Value tap = runs[0].tap, ahead = runs[0].first;
            for (size_t later = 1; later < runs.size(); ++later) {
              const Run& run = runs[later];
              tap = select(i >= run.start, run.tap, tap);
              ahead = select(i >= run.start, run.first - run.start, ahead);
            }
            return Tap{i + ahead, stencil.weight(tap, stencil.fraction_of(stencil.place_of(i + ahead)))};
          }};
}

// A filter that takes every input within `reach` of an output's centre.
struct Smooth {
  static double reach_of(const Resizing& resizing) {
    const double reach = std::max(resizing.ratio, 1.0) *
                         (1 + static_cast<int>(resizing.filter) - static_cast<int>(Filter::SmoothLinear));
    return resizing.precision == DType::F64 ? reach : static_cast<float>(reach);
  }

  static int64_t longest_of(const Resizing& resizing) {
    return static_cast<int64_t>(
        std::min(2 * std::ceil(reach_of(resizing)) + 1, static_cast<double>(resizing.inputs)));
  }

  // `sums` holds the sum of each output's weights. Without it they are not scaled.
  Smooth(Domain& each, const Resizing& resizing, const Array& sums)
      : filter(resizing.filter),
        ratio(each.number(resizing.ratio, resizing.precision)),
        reach(each.number(reach_of(resizing), resizing.precision)),
        narrowing(each.number(1 / std::max(resizing.ratio, 1.0), resizing.precision)),
        totals(sums.exists() ? each.table(sums) : Table()),
        inputs(each.word(resizing.inputs)),
        longest(each.word(longest_of(resizing))) {}

  Value nearest_edge(Value x) const {
    const Value whole = native_floor(x), index = to_index(whole);
    return min(as_word(max(select(x - whole < 0.5, index, index + 1), 0)), inputs);
  }
  Value first_of(Value centre) const { return nearest_edge(centre - reach); }
  Value end_of(Value centre) const { return min(nearest_edge(centre + reach), first_of(centre) + longest); }

  Value shape(Value x) const {
    if (filter == Filter::SmoothLinear) return max(1 - x, 0);
    if (filter == Filter::SmoothCubic) return select(x < 1, cubic_near(x, -0.5), cubic_far(min(x, 2), -0.5));
    const Value angle = min(x, 3) * std::numbers::pi, third = sin(angle * (1.0 / 3));
    const Value lobes = divide(3 * sin(angle) * third, angle * angle);
    return select(x < 1e-9, 1, select(x < 3, lobes, 0));
  }

  Value weight(Value input, Value output, Value centre) const {
    const Value raw = shape(abs((convert(input, centre.type()) - centre + 0.5) * narrowing));
    if (!totals.exists()) return raw;
    const Value total = totals.load(output);
    return divide(raw, select(total == 0, 1, total));
  }

  Filter filter;
  Input ratio, reach, narrowing;
  Table totals;
  Input inputs, longest;
};

Taps find_sources(const Smooth& smooth, Value copies, Value output) {
  const Value centre = centre_of(output, smooth.ratio),
              first = select(copies, output, smooth.first_of(centre));
  return {select(copies, 1, smooth.end_of(centre) - first), [=](Value i) {
            return Tap{first + i, select(copies, 1, smooth.weight(first + i, output, centre))};
          }};
}

Taps find_readers(const Smooth& smooth, const Search& search, Value input) {
  const Value level = convert(input, smooth.ratio.type()) + (1 - smooth.ratio) * 0.5;
  const Values bounds =
      search.firsts({level - smooth.reach, level + smooth.reach}, [&](size_t i, Value output) {
        const Value centre = centre_of(output, smooth.ratio);
        return (i == 0 ? smooth.end_of(centre) : smooth.first_of(centre)) <= input;
      });
  return {max(bounds[0], bounds[1]) - bounds[0], [=](Value i) {
            const Value output = bounds[0] + i;
            return Tap{output, smooth.weight(input, output, centre_of(output, smooth.ratio))};
          }};
}

TapRule sources(Domain& each, const Resizing& resizing, const Array& totals) {
  if (resizing.filter < Filter::SmoothLinear) {
    const Stencil stencil(each, resizing, false);
    return {[=](Value output) { return find_sources(stencil, output); }, stencil.width};
  }
  const auto find = [smooth = Smooth(each, resizing, totals), copies = each.flag(resizing.repeats != 0)](
                        Value output) { return find_sources(smooth, copies, output); };
  return {find, resizing.repeats == 0 ? Smooth::longest_of(resizing) : 1};
}

TapRule readers(Domain& each, const Resizing& resizing, const Array& totals) {
  const int64_t inputs = resizing.inputs, repeats = resizing.repeats;
  if (resizing.filter >= Filter::SmoothLinear) {
    const double reach = Smooth::reach_of(resizing);
    const Search::Range range(resizing, reach + resizing.ratio + 1);
    const auto find = [smooth = Smooth(each, resizing, totals), search = Search(each, range)](Value input) {
      return find_readers(smooth, search, input);
    };
    return {find, static_cast<int64_t>(range.most_within(2 * reach))};
  }
  const Stencil stencil(each, resizing, true);
  const double bias = stencil.placing == Placing::Corner
                          ? 0
                          : resizing.ratio / 2 - (resizing.filter == Filter::NearestExact ? 0 : 0.5);
  const Search::Range range(resizing, std::abs(bias));
  const auto find = [=, search = Search(each, range, repeats == 0 && inputs > 1),
                     shift = each.number(bias, DType::F32)](Value input) {
    return find_readers(stencil, search, shift, input);
  };
  const int64_t width = stencil.width;
  TapRule rule = {find, width * repeats};
  if (repeats != 0) return rule;
  // With a scale that does not suit the sizes, outputs pile up at the last input. The first half of an input
  // lies before its centre, and near an edge a run covers up to `width` inputs.
  const double beyond =
      std::max(range.outputs - (static_cast<double>(inputs) - bias) * range.inverse + range.slack, 0.0);
  const auto bounded = [&](double count) {
    return std::min(static_cast<int64_t>(count), width * resizing.outputs);
  };
  const auto taps = static_cast<double>(width);
  rule.most = bounded(range.most_within(width == 1 ? 1 : taps + 0.5) + (width == 4 ? beyond : 0));
  rule.most_at_ends = bounded(taps * (range.most_within(width == 1 ? 1 : 1.75) + beyond));
  return rule;
}

}  // namespace

void interpolate(const Output& out, const Array& source, const std::vector<Resizing>& axes,
                 bool is_gradient) {
  Resampling each(out);
  for (const Resizing& resizing : axes) {
    Array totals;
    if (resizing.filter >= Filter::SmoothLinear) {
      Resampling weights(totals = empty(out.launcher(), {resizing.outputs}, resizing.precision));
      weights.rules.push_back(sources(weights, resizing, {}));
      weights.sum({});
    }
    each.rules.push_back((is_gradient ? readers : sources)(each, resizing, totals));
  }
  each.sum(source);
}

}  // namespace anygpu::ops
