#include "ops/taps.h"

namespace anygpu::ops {
namespace {

constexpr size_t kMostAxes = 3;
using PerAxis = Few<Input, kMostAxes>;

enum class Goal : uint8_t { Sum, Largest, Chosen };
// Whether a call visits all of a place's taps, or one of them for a reduction, or ends that reduction.
enum class Stage : uint8_t { Whole, OneTap, Finish };

Value times(Value a, Value b) { return a.is_literal() ? b : a * b; }

// Lets the lowest position, which wins a reduction's ties, be that of the last NaN. It is its own inverse.
Values reverse_nans(Value x, Value index) { return {x, select(is_nan(x), ~index, index)}; }

// All that a kernel depends on, apart from the rules.
struct Choices {
  struct Source {
    Table table;
    Input base;
    PerAxis strides;
  };

  Goal goal;
  Type type;
  Division::By divides_by;
  bool divides_terms;
  // The divisor of a sum, the value that any other beats, or the target's own index.
  Input extra;
  Stage stage = Stage::Whole;
  PerAxis places, source_sizes, picks;
  Few<Source, 2> sources;
};

// Visits every combination of the taps along each axis.
class Walker {
 public:
  struct Visit {
    Values elements, lengths;
    Value weight = 1;
    Value flat_index = u32(0);
  };
  using Visitor = std::function<void(const Visit&)>;

  Walker(const std::vector<Taps>& axes, const Choices& choices) : axes_(axes), choices_(choices) {}

  Value first_index() const {
    Value flat = u32(0);
    for (size_t axis = 0; axis < axes_.size(); ++axis)
      flat = flat * choices_.source_sizes[axis] + axes_[axis].at(u32(0)).from;
    return flat;
  }

  void for_each(const Visitor& visitor) const {
    Values bases;
    for (const Choices::Source& source : choices_.sources) bases.push_back(source.base);
    descend(0, bases, {}, visitor);
  }

 private:
  void descend(size_t axis, const Values& offsets, Visit visit, const Visitor& visitor) const {
    if (axis == axes_.size()) {
      for (size_t i = 0; i < offsets.size(); ++i)
        visit.elements.push_back(choices_.sources[i].table.load(offsets[i]));
      return visitor(visit);
    }
    const auto take = [&](const Tap& tap) {
      Values moved = offsets;
      for (size_t i = 0; i < moved.size(); ++i)
        moved[i] = moved[i] + tap.from * choices_.sources[i].strides[axis] + tap.shift;
      Visit deeper = visit;
      deeper.lengths.push_back(tap.length);
      deeper.weight = times(visit.weight, tap.weight);
      if (choices_.goal == Goal::Largest)
        deeper.flat_index = visit.flat_index * choices_.source_sizes[axis] + tap.from;
      const auto go_on = [&] { descend(axis + 1, moved, deeper, visitor); };
      tap.counts ? when(*tap.counts, go_on) : go_on();
    };
    const Taps& taps = axes_[axis];
    if (!taps.listed.empty()) {
      for (const Tap& tap : taps.listed) take(tap);
    } else if (choices_.stage == Stage::Whole) {
      loop(taps.count, [&](Value i) { take(taps.at(i)); });
    } else {
      when(choices_.picks[axis] < taps.count, [&] { take(taps.at(choices_.picks[axis])); });
    }
  }

  const std::vector<Taps>& axes_;
  const Choices& choices_;
};

class Kernel final : public Composite {
 public:
  Kernel(const std::vector<TapRule>& rules, Choices choices, Stage stage) : rules_(rules), choices_(choices) {
    choices_.stage = stage;
  }

  Values call(const Arguments& arguments) const override {
    std::vector<Taps> axes;
    Values lengths;
    for (const TapRule& rule : rules_)
      lengths.push_back(axes.emplace_back(rule.find(rule.captures, choices_.places[lengths.size()])).length);
    if (choices_.stage == Stage::Finish) return {divided(arguments.handed[0], lengths)};
    const Walker walker(axes, choices_);
    if (choices_.goal == Goal::Largest) return largest(walker);
    if (choices_.goal == Goal::Chosen) return {chosen(walker)};
    const Value total = sum(walker, !axes[0].listed.empty());
    return {choices_.stage == Stage::Whole && !choices_.divides_terms ? divided(total, lengths) : total};
  }

  void identify(Signature& signature) const override {
    signature.add(reinterpret_cast<uintptr_t>(&reverse_nans));  // tells this from other composites
    Captures(choices_).identify(signature);
    for (const TapRule& rule : rules_) {
      signature.add(reinterpret_cast<uintptr_t>(rule.find));
      rule.captures.identify(signature);
    }
  }

  size_t length() const override { return 1; }

 private:
  Value divided(Value x, const Values& lengths) const {
    const auto divide_by = [&](Value divisor) {
      divisor = convert(divisor, choices_.type);
      x = is_float(choices_.type) ? divide(x, divisor) : x / divisor;
    };
    switch (choices_.divides_by) {
      case Division::By::Nothing: break;
      case Division::By::Volume:
        divide_by(std::accumulate(lengths.begin(), lengths.end(), Value(1), times));
        break;
      case Division::By::EachLength: std::ranges::for_each(lengths, divide_by); break;
      case Division::By::Number: divide_by(choices_.extra); break;
    }
    return x;
  }

  Value sum(const Walker& walker, bool is_listed) const {
    Variable total(constant(choices_.type, 0));
    bool is_first = is_listed;
    walker.for_each([&](const Walker::Visit& visit) {
      Value x = visit.elements.empty() ? constant(choices_.type, 1) : visit.elements[0];
      if (choices_.divides_terms) x = divided(x, visit.lengths);
      if (std::exchange(is_first, false)) {
        total = times(visit.weight, x);
      } else if (!visit.weight.is_literal()) {
        total = fma(visit.weight, x, total);
      } else if (is_float(choices_.type) && choices_.divides_by == Division::By::Nothing) {
        // A lone term is copied, which keeps a subnormal.
        total = select(is_zero(total) && !is_zero(x), x, total + x);
      } else {
        total = total + x;
      }
    });
    return total;
  }

  Values largest(const Walker& walker) const {
    Variable best(choices_.extra), index(walker.first_index());
    walker.for_each([&](const Walker::Visit& visit) {
      const Value x = visit.elements[0], wins = less(best, x) || is_nan(x);
      best = select(wins, x, best);
      index = select(wins, visit.flat_index, index);
    });
    return choices_.stage == Stage::Whole ? Values{best, index} : reverse_nans(best, index);
  }

  Value chosen(const Walker& walker) const {
    Variable total(constant(choices_.type, 0));
    walker.for_each([&](const Walker::Visit& visit) {
      total = total + select(visit.elements[1] == convert(choices_.extra, Type::I64), visit.elements[0], 0);
    });
    return total;
  }

  const std::vector<TapRule>& rules_;
  Choices choices_;
};

// Some places along an axis, which have at most `most` taps each, and `usual` on average.
struct Stretch {
  int64_t first, step, count, most, usual;
};

class Job {
 public:
  Job(Resampling& resampling, Goal goal, Input extra, Arrays sources, const Array& indices = {},
      const Division& division = {})
      : all_(resampling),
        indices_(indices),
        choices_{goal, all_.target.type(), division.by, division.of_terms, extra},
        rank_(all_.shape.size()),
        leading_(rank_ - all_.rules.size()),
        stretches_(all_.rules.size()) {
    const auto fits = [](const Dims& shape) { return std::ranges::max(shape) <= INT32_MAX; };
    std::ranges::copy_if(sources, std::back_inserter(sources_), &Array::exists);
    expect(rank_ < 60 && fits(all_.shape) && std::ranges::all_of(sources_, fits, &Array::shape),
           "it takes under 60 axes, of under 2^31 elements");
    for (size_t axis = leading_; axis < rank_; ++axis) choices_.places.push_back(resampling.coordinate(axis));
  }

  void run() {
    constexpr double kShortLoops = 1024;
    double longest = 1;
    for (const TapRule& rule : all_.rules)
      longest *= static_cast<double>(std::max(rule.most, rule.most_at_ends));
    if (product(all_.shape) > 0) run_from(0, longest <= kShortLoops);
  }

 private:
  // Ends with far more taps than the places between them run apart, unless all loops are short.
  void run_from(size_t axis, bool is_short) {
    if (axis == stretches_.size()) return launch();
    const TapRule& rule = all_.rules[axis];
    const int64_t size = all_.shape[leading_ + axis];
    const int64_t most = std::max<int64_t>(rule.most, 1), at_ends = std::max(most, rule.most_at_ends);
    const auto run_with = [&](const Stretch& stretch) {
      stretches_[axis] = stretch;
      run_from(axis + 1, is_short);
    };
    if (is_short || size <= 2 || at_ends <= 4 * most)
      return run_with({0, 1, size, at_ends, std::min(at_ends, most + 2 * (at_ends - most) / size)});
    run_with({1, 1, size - 2, most, most});
    run_with({0, size - 1, 2, at_ends, at_ends});
  }

  // Over the current stretch of each axis.
  void launch() const {
    Domain each = all_;
    int64_t most = 1, usual = 1;
    for (size_t axis = 0; axis < stretches_.size(); ++axis) {
      each.shape[leading_ + axis] = stretches_[axis].count;
      most *= stretches_[axis].most;
      usual *= stretches_[axis].usual;
    }
    // Nested loops take more trips than they have taps. A few long loops would leave the GPU idle.
    constexpr int64_t kShortLoop = 512, kManyPlaces = 1 << 14;
    const bool reduces = most > kMostTrips / 4 || (usual > kShortLoop && product(each.shape) < kManyPlaces);
    for (size_t axis = 0; reduces && axis < stretches_.size(); ++axis)
      each.shape.push_back(stretches_[axis].most);
    for (Operand& operand : each.operands) {
      if (operand.is_walked()) operand.view = within(operand.view, each.shape.size());
    }
    Views outputs = {within(all_.target.view(), each.shape.size())};
    if (indices_.exists()) outputs.push_back(within(indices_.view(), each.shape.size()));
    const Kernel last(all_.rules, choices_, Stage::Finish);
    Expression finish;
    if (reduces && choices_.divides_by != Division::By::Nothing && !choices_.divides_terms)
      finish = each.with(Function(last));
    const Kernel kernel(all_.rules, with_sources(each, reduces), reduces ? Stage::OneTap : Stage::Whole);
    const Expression element = each.with(Function::looping(Function(kernel), reduces ? 4 : usual));
    if (!reduces) return map(each.launcher, each.shape, outputs, element);
    const bool finds = choices_.goal == Goal::Largest;
    if (finds) finish.function = reverse_nans;
    const Reducer reducer = {finds ? Reducer::Kind::ArgMax : Reducer::Kind::Sum, choices_.type};
    reduce(each.launcher, {each.shape, axes_from(rank_), element, reducer, finish, outputs});
  }

  // From the target's shape to the stretches'.
  View within(View view, size_t rank) const {
    for (size_t axis = 0; axis < stretches_.size(); ++axis) {
      view.offset += stretches_[axis].first * view.strides[leading_ + axis];
      view.strides[leading_ + axis] *= stretches_[axis].step;
    }
    while (view.strides.size() < rank) view.strides.push_back(0);
    return view;
  }

  Choices with_sources(Domain& each, bool reduces) const {
    Choices choices = choices_;
    for (const Array& array : sources_) {
      Choices::Source source = {each.table(array), each.leading_offset(array, leading_)};
      for (size_t axis = leading_; axis < rank_; ++axis)
        source.strides.push_back(each.word(array.strides[axis]));
      choices.sources.push_back(source);
    }
    for (size_t axis = 0; axis < stretches_.size(); ++axis) {
      if (choices.goal == Goal::Largest)
        choices.source_sizes.push_back(each.word(sources_[0].shape[leading_ + axis]));
      if (reduces) choices.picks.push_back(each.coordinate(rank_ + axis));
    }
    if (reduces && !sources_.empty()) {
      // Never read: it shows the reduction which way neighbours lie in the source.
      each.leading_offset(sources_[0], leading_);
      std::copy_n(&sources_[0].strides[leading_], stretches_.size(),
                  &each.operands.back().view.strides[rank_]);
    }
    return choices;
  }

  const Resampling& all_;
  std::vector<Array> sources_;
  Array indices_;
  Choices choices_;
  size_t rank_, leading_;
  std::vector<Stretch> stretches_;
};

Number lowest(DType dtype) {
  if (is_float(value_type(dtype))) return -INFINITY;
  return dtype == DType::U8 ? 0 : INT64_MIN >> (64 - 8 * size_of(dtype));
}

}  // namespace

void Resampling::sum(const Array& source, const Division& division) {
  const Input divisor = division.by == Division::By::Number ? number(division.number, target.dtype) : Input();
  Job(*this, Goal::Sum, divisor, {source}, {}, division).run();
}

void Resampling::find_largest(const Output& indices, const Array& source) {
  Job(*this, Goal::Largest, number(lowest(source.dtype), source.dtype), {source}, indices).run();
}

void Resampling::sum_chosen(const Array& source, const Array& indices) {
  Dims own = row_major_strides(shape);
  std::fill(own.begin(), own.end() - rules.size(), 0);
  Job(*this, Goal::Chosen, position(own), {source, indices}).run();
}

}  // namespace anygpu::ops
