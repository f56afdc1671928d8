#include <ATen/core/Reduction.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/nll_loss_backward_meta.h>
#include <ATen/ops/nll_loss_forward_meta.h>
#include <ATen/ops/result_type.h>

#include "math/arithmetic.h"
#include "math/exponential.h"
#include "torch/ops/lookup.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using at::Reduction::Mean;
using at::Reduction::None;

// One label's class and weight. The weight is zero, and the class too, if the label is ignored or out of
// range.
struct Label {
  explicit Label(Arguments& arguments) {
    const Value target = convert(arguments.next(), Type::I64), ignored = target == arguments.next();
    const Value in_range = target >= 0 && target < arguments.next();
    arguments.next().fail_if(!ignored && !in_range);
    counts = in_range && !ignored;
    index = select(counts, low(target), 0);
    const Argument& weights = arguments.next();
    const Value stride = arguments.next();
    weight =
        select(counts, weights.value.is_literal() ? weights.table.load(index * stride) : weights.value, 0);
  }

  Value counts, index, weight;
};

// The scores have the classes on axis 1, or on their only axis.
int64_t class_axis(const Tensor& scores) { return scores.dim() == 1 ? 0 : 1; }

Operands label_operands(const Tensor& scores, const Tensor& labels, const Tensor& weight,
                        int64_t ignore_index) {
  const ScalarType dtype = scores.scalar_type();
  expect(is_in(kFloat, dtype) && (labels.scalar_type() == at::kLong || labels.scalar_type() == at::kByte) &&
         (!weight.defined() || weight.dtype() == dtype));
  const int64_t classes = scores.size(class_axis(scores));
  expect(classes > 0);
  return {element(labels),
          scalar(ignore_index, at::kLong),
          scalar(classes, at::kLong),
          queue_of(scores).fault("nll_loss: a target is out of bounds", true),
          weight.defined() ? Operand::table(view_of(weight)) : math_scalar(1, dtype),
          Operand::word(weight.defined() ? weight.stride(-1) : 0)};
}

Values weighted_loss(Arguments& arguments) {
  const Label label(arguments);
  const Table& scores = arguments.next().table;
  const Value row = arguments.next(), score = scores.load(row + label.index * arguments.next());
  return {select(label.counts, -score * label.weight, 0), label.weight};
}

void nll_loss(const Tensor& out, const Tensor& total_weight, const Tensor& scores, const Tensor& target,
              const Tensor& weight, int64_t reduction, int64_t ignore_index) {
  const int64_t axis = class_axis(scores);
  const Tensor labels = axis == 0 ? target.reshape({}) : target;
  Operands operands = label_operands(scores, labels, weight, ignore_index);
  for (const Operand& operand :
       {Operand::table(view_of(scores)), Operand::position(to_dims(scores.select(axis, 0).strides())),
        Operand::word(scores.stride(axis))})
    operands.push_back(operand);
  if (reduction == None && axis != 0) {
    total_weight.zero_();
    return map_into(out, weighted_loss, operands);
  }
  const auto average = [](Value loss, Value weights) { return Values{math::divide(loss, weights), weights}; };
  reduce_into({out, total_weight}, labels, kAllAxes, {weighted_loss, operands},
              {.type = math_type(scores.scalar_type()), .count = 2},
              {reduction == Mean ? Function(average) : Function(), {}});
}

void nll_loss_backward(const Tensor& out, const Tensor& grad, const Tensor& target, const Tensor& weight,
                       int64_t reduction, int64_t ignore_index, const Tensor& total_weight) {
  const int64_t axis = class_axis(out);
  const auto over_classes = [&](const Tensor& tensor) {
    return (axis == 0 || tensor.numel() == 1 ? tensor.reshape({}) : tensor.unsqueeze(1)).expand(out.sizes());
  };
  const Tensor labels = over_classes(target),
               upstream = over_classes(reduction == Mean ? grad.div(total_weight) : grad);
  Operands operands = label_operands(out, labels, weight, ignore_index);
  operands.push_back(element(upstream));
  operands.push_back(coordinate(out.dim(), axis));
  const auto gradient = [](Arguments& arguments) {
    const Label label(arguments);
    const Value scaled = -label.weight * arguments.next();
    return select(label.counts && label.index == arguments.next(), scaled, 0);
  };
  map_into(out, gradient, operands);
}

void expect_image_labels(const Tensor& scores, const Tensor& target, const Tensor& weight) {
  expect(scores.dim() == 4 && scores.size(1) > 0 && target.sizes() == scores.select(1, 0).sizes() &&
         (!weight.defined() || weight.numel() == scores.size(1)));
}

// A loss of each (input, target) pair, reduced as asked.
Tensor pair_loss(const Tensor& input, const Tensor& target, int64_t reduction, Function function,
                 double parameter = 0) {
  const ScalarType dtype = at::result_type(input, target);
  expect(is_in(kFloat, dtype));
  const auto [x, y] = at::expand_outplace(input, target);
  Operands operands = {element(*x, x->dim(), dtype), element(*y, x->dim(), dtype),
                       math_scalar(parameter, dtype)};
  Tensor out = reduction == None ? at::empty_like(*x, dtype) : empty({}, input.options().dtype(dtype));
  if (reduction == None) return map_into(out, function, operands), out;
  reduce_into(out, *x, kAllAxes, {function, operands}, {.type = math_type(dtype)},
              divided_by(reduction == Mean ? static_cast<double>(x->numel()) : 1, dtype));
  return out;
}

// `slope` is the loss's derivative at (input, target, parameter).
template <Value (*slope)(Value, Value, Value)>
Tensor pair_loss_backward(const Tensor& grad, const Tensor& input, const Tensor& target, int64_t reduction,
                          double parameter = 0) {
  const ScalarType dtype = grad.scalar_type();
  const double share = reduction == Mean ? 1 / static_cast<double>(input.numel()) : 1;
  const auto gradient = [](Value x, Value y, Value upstream, Value p, Value factor) {
    return factor * slope(x, y, p) * upstream;
  };
  return map_floats({}, {input.to(dtype), target.to(dtype), grad}, gradient,
                    {math_scalar(parameter, dtype), math_scalar(share, dtype)});
}

Value squared_error(Value x, Value y) { return (x - y) * (x - y); }
Value squared_error_slope(Value x, Value y, Value) { return 2 * (x - y); }

Value smooth_l1(Value x, Value y, Value beta) {
  const Value gap = math::abs(x - y);
  return select(math::less(gap, beta), math::divide(0.5 * gap * gap, beta), gap - 0.5 * beta);
}

Value smooth_l1_slope(Value x, Value y, Value beta) {
  return select(math::less_equal(beta, math::abs(x - y)), math::sign(x - y), math::divide(x - y, beta));
}

Value huber(Value x, Value y, Value delta) {
  const Value gap = math::abs(x - y);
  return select(math::less(gap, delta), 0.5 * gap * gap, delta * (gap - 0.5 * delta));
}

Value huber_slope(Value x, Value y, Value delta) {
  return math::minimum(math::maximum(x - y, -delta), delta);
}

Value cross_entropy_slope(Value p, Value y, Value) {
  return math::divide(p - y, math::maximum((1 - p) * p, 1e-12));
}

Tensor binary_cross_entropy(const Tensor& input, const Tensor& target, const std::optional<Tensor>& weight,
                            int64_t reduction) {
  const auto entropy = [](Value p, Value y, const Argument& fault) {
    const auto is_probability = [](Value x) { return math::less_equal(0, x) && math::less_equal(x, 1); };
    fault.fail_if(!is_probability(p) || !is_probability(y));
    return (y - 1) * math::maximum(math::log1p(-p), -100) - y * math::maximum(math::log(p), -100);
  };
  Tensor losses = map_floats(
      {}, {input, target.reshape_as(input)}, entropy,
      {queue_of(input).fault(
          "binary_cross_entropy: all elements of input and target should be between 0 and 1", false)});
  if (weight && weight->defined()) losses.mul_(*weight);
  if (reduction == None) return losses;
  return reduction == Mean ? losses.mean() : losses.sum();
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using Optional = const std::optional<Tensor>&;
  structured_pair<structured_nll_loss_forward>(
      {"nll_loss_forward", "output"},
      [](auto& op, T scores, T target, at::OptionalTensorRef weight, int64_t reduction, int64_t ignored) {
        nll_loss(op.out(0), op.out(1), scores, target, weight.getTensorRef(), reduction, ignored);
      });
  structured<structured_nll_loss_backward>(
      "nll_loss_backward", [](auto& op, T grad, T, T target, at::OptionalTensorRef weight, int64_t reduction,
                              int64_t ignored, T total) {
        nll_loss_backward(op.out(), grad, target, weight.getTensorRef(), reduction, ignored, total);
      });
  implement("nll_loss2d_forward",
            [](T scores, T target, Optional weight, int64_t reduction, int64_t ignored) {
              expect_image_labels(scores, target, given(weight));
              const Tensor out = empty(reduction == None ? target.sizes() : IntArrayRef(), scores.options()),
                           total = empty({}, scores.options());
              nll_loss(out, total, scores, target, given(weight), reduction, ignored);
              return std::tuple(out, total);
            });
  implement("nll_loss2d_backward",
            [](T grad, T scores, T target, Optional weight, int64_t reduction, int64_t ignored, T total) {
              expect_image_labels(scores, target, given(weight));
              Tensor out = at::empty_like(scores);
              nll_loss_backward(out, grad, target, given(weight), reduction, ignored, total);
              return out;
            });

  implement("mse_loss", [](T input, T target, int64_t reduction) {
    return pair_loss(input, target, reduction, squared_error);
  });
  implement("mse_loss_backward", [](T grad, T input, T target, int64_t reduction) {
    return pair_loss_backward<squared_error_slope>(grad, input, target, reduction);
  });
  implement("smooth_l1_loss", [](T input, T target, int64_t reduction, double beta) {
    TORCH_CHECK(beta >= 0, "smooth_l1_loss does not support negative values for beta.");
    return pair_loss(input, target, reduction, smooth_l1, beta);
  });
  implement("smooth_l1_loss_backward", pair_loss_backward<smooth_l1_slope>);
  implement("huber_loss", [](T input, T target, int64_t reduction, double delta) {
    expect(delta > 0);
    return pair_loss(input, target, reduction, huber, delta);
  });
  implement("huber_loss_backward", pair_loss_backward<huber_slope>);
  implement("binary_cross_entropy", binary_cross_entropy);
  implement("binary_cross_entropy_backward",
            [](T grad, T input, T target, Optional weight, int64_t reduction) {
              return pair_loss_backward<cross_entropy_slope>(
                  weight && weight->defined() ? grad.mul(*weight) : grad, input, target, reduction);
            });
  implement_out("mse_loss.out", "mse_loss");
  implement_out("smooth_l1_loss.out", "smooth_l1_loss");
  implement_out("huber_loss.out", "huber_loss");
  implement_out("binary_cross_entropy.out", "binary_cross_entropy");
  implement_out("nll_loss2d_forward.output", "nll_loss2d_forward");
}

}  // namespace anygpu::backend
