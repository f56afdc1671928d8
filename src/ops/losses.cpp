#include "ops/training.h"

#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

int64_t class_axis(const Array& scores) { return scores.rank() == 1 ? 0 : 1; }

class LabelReader {
 public:
  // The weight is zero, and the class too, if the label is ignored or out of range.
  struct Label {
    Value counts, index, weight;
  };

  LabelReader(Domain& each, const Array& targets, const Labels& labels, const Array& scores)
      : type_(scores.type()),
        target_(each.element(targets)),
        ignored_(each.number(labels.ignored, DType::I64)),
        classes_(each.number(scores.size(class_axis(scores)), DType::I64)),
        check_(each.check("nll_loss: a target is out of bounds", true)) {
    if (!labels.weights.exists()) return;
    weights_ = each.table(labels.weights);
    stride_ = each.word(labels.weights.stride(-1));
  }

  Label read() const {
    const Value target = convert(target_, Type::I64), in_range = target >= 0 && target < classes_;
    check_.fail_if(target != ignored_ && !in_range);
    const Value counts = in_range && target != ignored_, index = select(counts, low(target), 0);
    return {counts, index,
            select(counts, weights_.exists() ? weights_.load(index * stride_) : constant(type_, 1), 0)};
  }

 private:
  Type type_;
  Input target_, ignored_, classes_, stride_;
  Check check_;
  Table weights_;
};

Value loss_of(Pairwise loss, Value x, Value y, Value parameter) {
  const Value gap = abs(x - y), is_near = less(gap, parameter);
  switch (loss) {
    case Pairwise::SquaredError: return (x - y) * (x - y);
    case Pairwise::SmoothL1:
      return select(is_near, divide(0.5 * gap * gap, parameter), gap - 0.5 * parameter);
    case Pairwise::Huber: return select(is_near, 0.5 * gap * gap, parameter * (gap - 0.5 * parameter));
    default: return (y - 1) * maximum(log1p(-x), -100) - y * maximum(log(x), -100);
  }
}

Value slope_of(Pairwise loss, Value x, Value y, Value parameter) {
  switch (loss) {
    case Pairwise::SquaredError: return 2 * (x - y);
    case Pairwise::SmoothL1:
      return select(less_equal(parameter, abs(x - y)), sign(x - y), divide(x - y, parameter));
    case Pairwise::Huber: return minimum(maximum(x - y, -parameter), parameter);
    default: return divide(x - y, maximum((1 - x) * x, 1e-12));
  }
}

// By how much the score of a class that is no label comes within the margin of a label's.
Value violation(Value right, Value right_repeats, Value wrong, Value wrong_repeats) {
  const Value amount = 1 - right + wrong;
  return select(right_repeats > 0 && wrong_repeats == 0 && less(0, amount), amount, 0);
}

}  // namespace

void nll_loss(const Output& out, const Output& total_weight, const Array& scores, const Labels& labels,
              Reduce reduce) {
  const int64_t axis = class_axis(scores);
  const Array targets = axis == 0 ? labels.targets.reshape({}) : labels.targets;
  Domain each(scores.launcher(), targets.shape);
  const auto weighted = [reader = LabelReader(each, targets, labels, scores), table = each.table(scores),
                         row = each.position(scores.select(axis, 0).strides),
                         stride = each.word(scores.stride(axis))] {
    const auto [counts, index, weight] = reader.read();
    return Values{select(counts, -table.load(row + index * stride) * weight, 0), weight};
  };
  if (reduce == Reduce::None && axis != 0) {
    fill(total_weight);
    return each.map({out}, weighted);
  }
  const Function average = [](Value loss, Value total) { return Values{divide(loss, total), total}; };
  each.reduce(kAllAxes, {out, total_weight}, weighted, {Fold::Sum, scores.type(), 2},
              {reduce == Reduce::Mean ? average : Function(), {}});
}

void nll_loss_backward(const Output& out, const Array& grad, const Labels& labels) {
  const auto over_classes = [](const Array& x) { return x.count() == 1 ? x.reshape({}) : x.unsqueeze(1); };
  // The labels are read apart, so that little is left to do for each class.
  const Dims rows = without_axes(out.shape, only_axis(class_axis(out)));
  const Array classes = empty(out.launcher(), rows, DType::U32),
              slopes = empty(out.launcher(), rows, out.dtype);
  Domain row(classes), each(out);
  row.map({classes, slopes}, [reader = LabelReader(row, over_classes(labels.targets), labels, out),
                              upstream = row.element(over_classes(grad))] {
    const auto [counts, index, weight] = reader.read();
    return Values{index, select(counts, -weight * upstream, 0)};
  });
  each.map({out}, [index = each.element(classes), slope = each.element(slopes),
                   own = each.coordinate(class_axis(out))] { return select(index == own, slope, 0); });
}

void pair_loss(const Output& out, const Array& input, const Array& target, Pairwise loss, double parameter,
               Reduce reduce) {
  Domain each(out.launcher(), input.shape);
  const Input x = each.element(input, out.dtype), y = each.element(target, out.dtype),
              p = each.number(parameter, out.dtype);
  const Check check =
      loss == Pairwise::CrossEntropy
          ? each.check("binary_cross_entropy: all elements of input and target should be between 0 and 1")
          : Check();
  const auto term = [=] {
    const auto is_probability = [](Value z) { return less_equal(0, z) && less_equal(z, 1); };
    if (check.exists()) check.fail_if(!is_probability(x) || !is_probability(y));
    return loss_of(loss, x, y, p);
  };
  if (reduce == Reduce::None) return each.map({out}, term);
  each.reduce(kAllAxes, {out}, term, {Fold::Sum, out.type()},
              divided_by(reduce == Reduce::Mean ? static_cast<double>(input.count()) : 1, out.dtype));
}

Function pair_loss_gradient(Pairwise loss) {
  return [=](Value x, Value y, Value grad, Value parameter, Value factor) {
    return factor * slope_of(loss, x, y, parameter) * grad;
  };
}

void label_violations(const Output& out, const Array& scores, const Array& repeats, bool as_slopes) {
  Domain each(out.launcher(), {scores.size(0), scores.size(1), scores.size(1)});
  const Input x = each.element(scores.unsqueeze(2)), x_repeats = each.element(repeats.unsqueeze(2)),
              y = each.element(scores.unsqueeze(1)), y_repeats = each.element(repeats.unsqueeze(1));
  const auto term = [=] {
    const Value own = violation(x, x_repeats, y, y_repeats);
    if (!as_slopes) return own;
    return select(is_zero(violation(y, y_repeats, x, x_repeats)), 0, y_repeats) -
           select(is_zero(own), 0, x_repeats);
  };
  each.reduce(only_axis(2), {out}, term, {Fold::Sum, out.type()});
}

// One launch for each time step.
void sum_paths(const Output& out, const Paths& paths, int direction) {
  for (int64_t i = 0; i < out.size(0); ++i) {
    const int64_t now = direction > 0 ? i : out.size(0) - 1 - i;
    Domain each(out.select(0, now));
    const Table before = each.table(out.select(0, i == 0 ? now : now - direction));
    const Input slot = each.flat_position(), state = each.coordinate(1), time = each.word(now),
                times = each.element(paths.times, DType::U32),
                states = each.element(paths.states, DType::U32),
                emitted = each.element(paths.emitted.select(0, now)), may_skip = each.element(paths.may_skip),
                step = each.word(direction);
    each.map({out.select(0, now)}, [=] {
      const Value never = -infinity_like(emitted), forward = step == 1, always = constant(Type::Bool, 1);
      const Value passed = select(forward, state, states - 1 - state);  // states that lie behind this one
      const auto from = [&](int back, Value allowed) {
        return choose(
            allowed && passed >= back, [&] { return before.load(slot - step * back); },
            [&] { return never; });
      };
      const auto continued = [&] {
        return logaddexp(logaddexp(from(0, always), from(1, always)), from(2, may_skip));
      };
      const auto inside = [&] {
        const Value starts = time == select(forward, u32(0), times - 1);
        return emitted + choose(starts, [&] { return select(passed < 2, 0, never); }, continued);
      };
      return choose(time < times && state < states, inside, [&] { return never; });
    });
  }
}

}  // namespace anygpu::ops
