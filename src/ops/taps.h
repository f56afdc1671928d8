#pragma once

#include "ops/domain.h"

// Pooling, interpolation and padding act on each of the last axes apart: a rule finds a place's few weighted
// source places inside the kernel. A gradient follows the transposed rule, so it needs no atomics.
namespace anygpu::ops {

struct Tap {
  Value from;
  Value weight = 1;
  Value length = 1;  // of the window that an average's gradient comes from
  Value shift = 0;   // in elements, along the source's inner axis
  std::optional<Value> counts = {};
};

// One place's taps along one axis: those listed, or else `count` others.
struct Taps {
  Value count;
  std::function<Tap(Value)> at;
  Value length = 1;  // what an average divides by
  std::vector<Tap> listed = {};
};

struct TapRule {
  // `find` takes a place, and captures as a Function does.
  template <class Find>
  TapRule(const Find& find, int64_t most)
      : find([](const Captures& kept, Value place) -> Taps { return kept.as<Find>()(place); }),
        captures(find),
        most(most) {}

  Taps (*find)(const Captures&, Value place);
  Captures captures;
  // Bounds on the count: anywhere, and at the first and last place if that is more.
  int64_t most, most_at_ends = 0;
};

// An average divides its sum, and its gradient each term.
struct Division {
  enum class By : uint8_t { Nothing, Volume, EachLength, Number };

  By by = By::Nothing;
  bool of_terms = false;
  int64_t number = 1;
};

// A target's places, with a rule for each of its last axes. A source has the same other axes and dtype.
struct Resampling : Domain {
  explicit Resampling(const Output& target) : Domain(target), target(target) {}

  // Without a source, adds up the weights.
  void sum(const Array& source, const Division& division = {});
  // The last NaN, or else the first of the largest. An index counts through the last axes.
  void find_largest(const Output& indices, const Array& source);
  // Adds up the taps whose index names the target's place.
  void sum_chosen(const Array& source, const Array& indices);

  Array target;
  std::vector<TapRule> rules;
};

}  // namespace anygpu::ops
