#include "torch/ops/taps.h"

#include <ATen/ops/from_blob.h>

#include "kernels/map.h"
#include "math/bits.h"

namespace anygpu::backend {
namespace {

// The lists of all axes, on the device: for each, where every place's taps start, and then what the taps
// take.
class Lists {
 public:
  Lists(const std::vector<Taps>& axes, const Tensor& source, const Tensor& target)
      : axes_(axes.size()), rank_(target.dim()) {
    std::vector<int32_t> words;
    for (const Taps& axis : axes) {
      bases_.push_back(static_cast<int64_t>(words.size()));
      words.resize(words.size() + axis.size() + 1);
    }
    std::vector<double> weights(words.size());
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      size_t start = bases_[axis];
      for (const auto& taps : axes[axis]) {
        words[start++] = static_cast<int32_t>(words.size());
        for (const Tap& tap : taps) {
          words.push_back(static_cast<int32_t>(tap.from));
          weights.push_back(tap.weight);
          weighted_ |= tap.weight != 1;
        }
      }
      words[start] = static_cast<int32_t>(words.size());
    }
    const auto count = static_cast<int64_t>(words.size());
    words_ = at::from_blob(words.data(), {count}, at::kUInt32).to(source.device());
    if (weighted_)
      weights_ = at::from_blob(weights.data(), {count}, at::kDouble)
                     .to(source.device(), math_dtype(source.scalar_type()));
  }

  // What Walker takes.
  Operands operands(at::TensorList sources) const {
    Operands all = {Operand::option(axes_), Operand::option(sources.size()), Operand::table(view_of(words_)),
                    Operand::option(weighted_ ? 1 : 0),
                    weighted_ ? Operand::table(view_of(weights_)) : Operand::option(0)};
    for (size_t axis = 0; axis < axes_; ++axis) {
      all.push_back(coordinate(rank_, rank_ - axes_ + axis)).view.offset = bases_[axis];
      all.push_back(Operand::word(sources[0].size(rank_ - axes_ + axis)));
    }
    for (const Tensor& source : sources) {
      Dims leading = to_dims(source.strides());
      std::fill(leading.end() - axes_, leading.end(), 0);
      all.push_back(Operand::table(view_of(source)));
      all.push_back(Operand::position(leading));
      for (const int64_t stride : source.strides().slice(rank_ - axes_)) all.push_back(Operand::word(stride));
    }
    return all;
  }

 private:
  size_t axes_, rank_;
  Dims bases_;
  bool weighted_ = false;
  Tensor words_, weights_;
};

// Visits every combination of one place's taps.
class Walker {
 public:
  // `weight` is a literal 1 if no tap has another.
  using Visit = std::function<void(const Values& elements, Value weight, Value flat_index)>;

  explicit Walker(Arguments& arguments)
      : axes_(arguments.next().option),
        sources_(arguments.next().option),
        words_(arguments.next().table),
        weighted_(arguments.next().option != 0),
        weights_(arguments.next().table) {
    for (Axis& axis : axes_) axis = {arguments.next(), arguments.next()};
    for (Source& source : sources_) {
      source = {arguments.next().table, arguments.next(), {}};
      for (size_t i = 0; i < axes_.size(); ++i) source.strides.push_back(arguments.next());
    }
  }

  Type type() const { return sources_[0].table.type(); }

  void for_each(const Visit& visit) const {
    Values offsets;
    for (const Source& source : sources_) offsets.push_back(source.base);
    descend(0, offsets, 1, u32(0), visit);
  }

 private:
  struct Axis {
    Value start, size;
  };
  struct Source {
    Table table;
    Value base;
    Values strides;
  };

  void descend(size_t axis, const Values& offsets, Value weight, Value flat, const Visit& visit) const {
    if (axis == axes_.size()) {
      Values elements;
      for (size_t i = 0; i < sources_.size(); ++i) elements.push_back(sources_[i].table.load(offsets[i]));
      return visit(elements, weight, flat);
    }
    loop(words_.load(axes_[axis].start), words_.load(axes_[axis].start + 1), 1, [&](Value tap) {
      const Value from = words_.load(tap);
      Values moved = offsets;
      for (size_t i = 0; i < moved.size(); ++i) moved[i] = moved[i] + from * sources_[i].strides[axis];
      descend(axis + 1, moved, weighted_ ? weight * weights_.load(tap) : weight,
              flat * axes_[axis].size + from, visit);
    });
  }

  std::vector<Axis> axes_;
  std::vector<Source> sources_;
  Table words_;
  bool weighted_;
  Table weights_;
};

// A lone tap of weight 1 is a copy, bit for bit.
Value weighted_sum(Arguments& arguments) {
  const Walker walker(arguments);
  Variable sum(constant(walker.type(), 0)), started(constant(Type::Bool, 0));
  walker.for_each([&](const Values& elements, Value weight, Value) {
    sum =
        weight.is_literal() ? select(started, sum + elements[0], elements[0]) : fma(weight, elements[0], sum);
    started = constant(Type::Bool, 1);
  });
  return sum;
}

void follow(const std::vector<Taps>& axes, const Tensor& target, const Tensor& source) {
  expect(target.dtype() == source.dtype());
  if (target.numel() == 0) return;
  const Lists lists(axes, source, target);
  map_into(target, weighted_sum, lists.operands(source));
}

}  // namespace

Resampling::Resampling(const Tensor& input, const Tensor& output, size_t axes, const TapRule& rule) {
  const size_t first = input.dim() - axes;
  expect(input.dim() == output.dim() && input.sizes().slice(0, first) == output.sizes().slice(0, first));
  for (size_t axis = 0; axis < axes; ++axis) {
    const int64_t from_size = input.size(first + axis), to_size = output.size(first + axis);
    Taps& taps = axes_.emplace_back(to_size);
    for (int64_t to = 0; to < to_size; ++to) {
      rule(taps[to], axis, to, from_size, to_size);
      for (const Tap& tap : taps[to]) expect(tap.from >= 0 && tap.from < from_size);
    }
  }
}

std::vector<Taps> Resampling::transposed(const Tensor& input) const {
  std::vector<Taps> all;
  for (const Taps& axis : axes_) {
    const int64_t size = input.size(input.dim() - axes_.size() + all.size());
    Taps& taps = all.emplace_back(size);
    for (size_t to = 0; to < axis.size(); ++to) {
      for (const Tap& tap : axis[to]) taps[tap.from].push_back({static_cast<int64_t>(to), tap.weight});
    }
  }
  return all;
}

void Resampling::apply(const Tensor& output, const Tensor& input) const { follow(axes_, output, input); }
void Resampling::apply_transposed(const Tensor& input_grad, const Tensor& output_grad) const {
  follow(transposed(input_grad), input_grad, output_grad);
}

void Resampling::maximum(const Tensor& output, const Tensor& indices, const Tensor& input) const {
  expect(is_in(kSigned, input.scalar_type()));
  const auto largest = [](Arguments& arguments) {
    const Walker walker(arguments);
    Variable best(constant(walker.type(), is_float(walker.type()) ? -INFINITY : 0)), index(u32(UINT32_MAX));
    walker.for_each([&](const Values& elements, Value, Value flat) {
      const Value wins = index == UINT32_MAX || math::less(best, elements[0]) || math::is_nan(elements[0]);
      best = select(wins, elements[0], best);
      index = select(wins, flat, index);
    });
    return Values{best, index};
  };
  const Lists lists(axes_, input, output);
  map(queue_of(input), to_dims(output.sizes()), {output_of(output), output_of(indices)},
      {largest, lists.operands(input)});
}

void Resampling::maximum_backward(const Tensor& input_grad, const Tensor& output_grad,
                                  const Tensor& indices) const {
  expect(is_in(kFloat, output_grad.scalar_type()) && indices.sizes() == output_grad.sizes() &&
         indices.scalar_type() == at::kLong);
  const auto collect = [](Arguments& arguments) {
    const Walker walker(arguments);
    const Value own = convert(arguments.next(), Type::I64);
    Variable sum(constant(walker.type(), 0));
    walker.for_each([&](const Values& elements, Value, Value) {
      sum = sum + select(elements[1] == own, elements[0], 0);
    });
    return Value(sum);
  };
  const Lists lists(transposed(input_grad), output_grad, input_grad);
  Operands operands = lists.operands({output_grad, indices});
  Dims within = row_major_strides(to_dims(input_grad.sizes()));
  std::fill(within.begin(), within.end() - axes_.size(), 0);
  operands.push_back(Operand::position(within));
  map_into(input_grad, collect, operands);
}

}  // namespace anygpu::backend
