#include <ATen/native/LossMulti.h>
#include "ops/elements.h"
#include "ops/training.h"
#include "torch/registry.h"

namespace anygpu::backend::losses {
namespace {

using at::Reduction::Mean;
using at::Reduction::None;
using enum ops::Pairwise;

ops::Reduce reduce_by(int64_t reduction) {
  return reduction == None ? ops::Reduce::None : reduction == Mean ? ops::Reduce::Mean : ops::Reduce::Sum;
}

ops::Labels labels_for(T scores, T target, T weight, int64_t ignore_index) {
  expect_dtype(kFloat, scores);
  expect_valid((target.scalar_type() == at::kLong || target.scalar_type() == at::kByte) &&
               (!weight.defined() || weight.dtype() == scores.dtype()) &&
               (scores.dim() > 1 || target.numel() == 1));
  expect(scores.size(scores.dim() == 1 ? 0 : 1) > 0, "there are no classes");
  return {target, weight, ignore_index};
}

void nll_loss(T out, T total_weight, T scores, T target, T weight, int64_t reduction, int64_t ignore_index) {
  ops::nll_loss(out, total_weight, scores, labels_for(scores, target, weight, ignore_index),
                reduce_by(reduction));
}

void nll_loss_backward(T out, T grad, T target, T weight, int64_t reduction, int64_t ignore_index,
                       T total_weight) {
  expect_valid(grad.dtype() == out.dtype() && (grad.numel() == 1 || grad.sizes() == target.sizes()) &&
               (total_weight.dtype() == out.dtype() || (reduction == None && out.dim() > 1)));
  ops::nll_loss_backward(out, reduction == Mean ? grad.div(total_weight) : grad,
                         labels_for(out, target, weight, ignore_index));
}

void expect_image_labels(T scores, T target, T weight) {
  expect_valid(scores.dim() == 4 && scores.size(1) > 0 && target.sizes() == scores.select(1, 0).sizes() &&
               (!weight.defined() || weight.numel() == scores.size(1)));
}

Tensor pair_loss(ops::Pairwise loss, T input, T target, int64_t reduction, double parameter = 0) {
  const ScalarType dtype = at::result_type(input, target);
  expect_dtype(kFloat, dtype);
  const auto [x, y] = at::expand_outplace(input, target);
  return computed(reduction == None ? at::empty_like(*x, dtype) : empty({}, input.options().dtype(dtype)),
                  ops::pair_loss, *x, *y, loss, parameter, reduce_by(reduction));
}

template <ops::Pairwise loss>
Tensor pair_loss_backward(T grad, T input, T target, int64_t reduction, double parameter = 0) {
  const ScalarType dtype = grad.scalar_type();
  const double share = reduction == Mean ? 1 / static_cast<double>(input.numel()) : 1;
  return map_floats({}, {input.to(dtype), target.to(dtype), grad}, ops::pair_loss_gradient(loss),
                    {math_scalar(parameter, dtype), math_scalar(share, dtype)});
}

Tensor binary_cross_entropy(T input, T target, Optional weight, int64_t reduction) {
  expect_valid(input.dtype() == target.dtype());
  Tensor losses = pair_loss(CrossEntropy, input, target.reshape_as(input), None);
  if (weight && weight->defined()) losses.mul_(*weight);
  if (reduction == None) return losses;
  return reduction == Mean ? losses.mean() : losses.sum();
}

// Hinge losses over many classes.

Tensor reduced(T losses, T input, int64_t reduction) {
  if (reduction == None && input.dim() == 2) return losses;
  return reduction == Mean ? losses.mean() : losses.sum();
}

// The gradient of `input`, given each loss's slopes.
Tensor scaled(T slopes, T grad, T input, int64_t reduction) {
  const int64_t count = reduction == Mean ? slopes.numel() : slopes.size(1);
  return slopes.div(count).mul_(grad.reshape({-1, 1})).view(input.sizes());
}

// By how much each wrong class comes within the margin of the right one.
struct Violations {
  Violations(T input, T target, S power, S margin, Optional weight) {
    int64_t rows = 0, classes = 0;
    native::multi_margin_loss_shape_check(rows, classes, input.dim(), input, target, weight);
    expect_valid((power.equal(1) || power.equal(2)) && is_in(kFloat, input.scalar_type()) &&
                 target.scalar_type() == at::kLong);
    const Tensor x = input.reshape({rows, classes});
    labels = target.reshape({rows, 1});
    amounts = x.add(at::rsub(x.gather(1, labels), margin)).clamp_min_(0).scatter_(1, labels, 0);
    weights = given(weight).defined() ? weight.value().take(labels) : at::ones({}, x.options());
  }

  Tensor labels, amounts, weights;
};

Tensor multi_margin(T input, T target, S power, S margin, Optional weight, int64_t reduction) {
  const Violations found(input, target, power, margin, weight);
  const Tensor losses = found.amounts.pow(power).mul_(found.weights).mean(1);
  return reduction == None && target.dim() > 0 ? losses : reduced(losses, input, reduction);
}

Tensor multi_margin_backward(T grad, T input, T target, S power, S margin, Optional weight,
                             int64_t reduction) {
  const Violations found(input, target, power, margin, weight);
  const Tensor slopes = (power.equal(1) ? found.amounts.sign() : found.amounts.mul(2)).mul_(found.weights);
  return scaled(slopes.scatter(1, found.labels, slopes.sum(1, true).neg_()), grad, input, reduction);
}

// A row's labels end at its first -1.
struct LabelViolations {
  LabelViolations(T input, T target) {
    int64_t rows = 0, classes = 0;
    native::multilabel_margin_loss_shape_check(rows, classes, input.dim(), input, target);
    expect_valid(is_in(kFloat, input.scalar_type()) && target.scalar_type() == at::kLong);
    x = input.reshape({rows, classes}).contiguous();
    const Tensor listed = target.reshape(x.sizes());
    ops::assert_true(listed.ge(-1).logical_and_(listed.lt(classes)).all(),
                     "multilabel_margin_loss: a target is out of range");
    const Tensor counts = listed.lt(0).cumsum(1).eq(0).to(x.scalar_type());
    repeats = at::zeros_like(counts).scatter_add_(1, listed.clamp(0, classes - 1), counts);
  }

  Tensor violations(bool as_slopes) const {
    return computed(empty(x.sizes(), x.options()), ops::label_violations, x, repeats, as_slopes);
  }

  Tensor x, repeats;
};

std::tuple<Tensor, Tensor> multilabel_margin(T input, T target, int64_t reduction) {
  const LabelViolations found(input, target);
  return {reduced(found.violations(false).mul_(found.repeats).mean(1), input, reduction),
          found.repeats.sign().view(target.sizes())};
}

Tensor multilabel_margin_backward(T grad, T input, T target, int64_t reduction, T) {
  return scaled(LabelViolations(input, target).violations(true), grad, input, reduction);
}

// Connectionist temporal classification.

class Paths {
 public:
  Paths(T scores, T targets, IntArrayRef input_lengths, IntArrayRef target_lengths, int64_t blank) {
    expect_valid(scores.dim() == 3 && scores.numel() > 0 &&
                 (scores.scalar_type() == at::kFloat || scores.scalar_type() == at::kDouble));
    const int64_t batch = scores.size(1);
    expect_valid(is_index(targets) && blank >= 0 && blank < scores.size(2) &&
                 std::ssize(input_lengths) == batch && std::ssize(target_lengths) == batch &&
                 std::ranges::min(input_lengths) >= 0 && std::ranges::min(target_lengths) >= 0 &&
                 std::ranges::max(input_lengths) <= scores.size(0));
    const int64_t longest = std::ranges::max(target_lengths);
    expect_valid(targets.dim() == 1
                     ? targets.size(0) == c10::sum_integers(target_lengths)
                     : targets.dim() == 2 && targets.size(0) == batch && targets.size(1) >= longest);
    const at::TensorOptions whole = scores.options().dtype(at::kLong);
    const Tensor lengths = at::tensor(target_lengths, whole).unsqueeze(1), steps = at::arange(longest, whole);
    times = at::tensor(input_lengths, whole).unsqueeze(1);
    states = lengths.mul(2).add_(1);
    const Tensor padded =
        targets.dim() == 2
            ? targets.slice(1, 0, longest)
            : targets.take(lengths.cumsum(0).sub_(lengths).add(steps).clamp_max_(targets.size(0) - 1));
    labels = at::full({batch, 2 * longest + 1}, blank, whole);
    labels.slice(1, 1, {}, 2).copy_(padded).masked_fill_(steps.ge(lengths), blank);
    emitted = scores.gather(2, labels.expand({scores.size(0), -1, -1}));
  }

  // Over (time, batch, state).
  Tensor sweep(int direction) const {
    const Tensor may_skip = labels.ne(labels.roll(2 * int64_t{direction}, 1));
    return computed(empty(emitted.sizes(), emitted.options()), ops::sum_paths,
                    {emitted, may_skip, times, states}, direction);
  }

  Tensor times, states;  // a column each
  Tensor labels, emitted;
};

std::tuple<Tensor, Tensor> ctc_loss(T scores, T targets, IntArrayRef input_lengths,
                                    IntArrayRef target_lengths, int64_t blank, bool) {
  const Paths paths(scores, targets, input_lengths, target_lengths, blank);
  const Tensor alpha = paths.sweep(1), state = at::arange(alpha.size(2), paths.states.options());
  const Tensor last = alpha.gather(0, paths.times.sub(1).clamp_min_(0).expand({1, -1, alpha.size(2)}))[0];
  const Tensor loss = last.masked_fill_(state.lt(paths.states.sub(2)), -INFINITY).logsumexp(1).neg_();
  return {loss.masked_fill_(paths.times.eq(0).logical_and_(paths.states.eq(1)).squeeze(1), 0),
          alpha.transpose(0, 1)};
}

Tensor ctc_loss_backward(T grad, T scores, T targets, IntArrayRef input_lengths, IntArrayRef target_lengths,
                         T loss, T alpha, int64_t blank, bool zero_infinity) {
  const Paths paths(scores, targets, input_lengths, target_lengths, blank);
  const Tensor through = paths.sweep(-1).add_(alpha.transpose(0, 1));
  const Tensor shares =
      through.add(loss.unsqueeze(1)).sub_(paths.emitted).exp_().masked_fill_(through.isneginf(), 0);
  const Tensor expected = at::zeros_like(scores).scatter_add_(2, paths.labels.expand(shares.sizes()), shares);
  const Tensor impossible = loss.isinf().unsqueeze(1);
  Tensor result =
      scores.exp().sub_(expected).mul_(grad.unsqueeze(1)).masked_fill_(impossible, zero_infinity ? 0 : NAN);
  return result.masked_fill_(
      at::arange(scores.size(0), paths.times.options()).view({-1, 1, 1}).ge(paths.times), 0);
}

std::vector<int64_t> listed(T lengths) {
  expect_valid(at::isIntegralType(lengths.scalar_type(), false));
  const Tensor host = lengths.to(at::kCPU, at::kLong).contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

ANYGPU_OPERATORS {
  structured<structured_nll_loss_forward, 2>(
      [](auto& op, T scores, T target, at::OptionalTensorRef weight, int64_t reduction, int64_t ignored) {
        nll_loss(op.out(0), op.out(1), scores, target, weight.getTensorRef(), reduction, ignored);
      });
  structured<structured_nll_loss_backward>([](auto& op, T grad, T, T target, at::OptionalTensorRef weight,
                                              int64_t reduction, int64_t ignored, T total) {
    nll_loss_backward(op.out(), grad, target, weight.getTensorRef(), reduction, ignored, total);
  });
  implement_with_out(
      "nll_loss2d_forward", [](T scores, T target, Optional weight, int64_t reduction, int64_t ignored) {
        expect_image_labels(scores, target, given(weight));
        const Tensor out = empty(reduction == None ? target.sizes() : IntArrayRef(), scores.options()),
                     total = empty({}, scores.options());
        nll_loss(out, total, scores, target, given(weight), reduction, ignored);
        return std::tuple(out, total);
      });
  implement("nll_loss2d_backward",
            [](T grad, T scores, T target, Optional weight, int64_t reduction, int64_t ignored, T total) {
              expect_image_labels(scores, target, given(weight));
              return computed(at::empty_like(scores), nll_loss_backward, grad, target, given(weight),
                              reduction, ignored, total);
            });

  implement_with_out("mse_loss", [](T input, T target, int64_t reduction) {
    return pair_loss(SquaredError, input, target, reduction);
  });
  implement("mse_loss_backward", [](T grad, T input, T target, int64_t reduction) {
    return pair_loss_backward<SquaredError>(grad, input, target, reduction);
  });
  implement_with_out("smooth_l1_loss", [](T input, T target, int64_t reduction, double beta) {
    TORCH_CHECK(beta >= 0, "smooth_l1_loss does not support negative values for beta.");
    return pair_loss(SmoothL1, input, target, reduction, beta);
  });
  implement("smooth_l1_loss_backward", pair_loss_backward<SmoothL1>);
  implement_with_out("huber_loss", [](T input, T target, int64_t reduction, double delta) {
    expect_valid(delta > 0);
    return pair_loss(Huber, input, target, reduction, delta);
  });
  implement("huber_loss_backward", pair_loss_backward<Huber>);
  implement_with_out("binary_cross_entropy", binary_cross_entropy);
  implement("binary_cross_entropy_backward",
            [](T grad, T input, T target, Optional weight, int64_t reduction) {
              return pair_loss_backward<CrossEntropy>(weight && weight->defined() ? grad.mul(*weight) : grad,
                                                      input, target, reduction);
            });

  implement_with_out("multi_margin_loss", multi_margin);
  implement("multi_margin_loss_backward", multi_margin_backward);
  implement_with_out("multilabel_margin_loss_forward", multilabel_margin);
  implement("multilabel_margin_loss_backward", multilabel_margin_backward);

  implement("_ctc_loss", ctc_loss);
  implement("_ctc_loss_backward", ctc_loss_backward);
  implement("_ctc_loss.Tensor",
            [](T scores, T targets, T inputs, T outputs, int64_t blank, bool zero_infinity) {
              return ctc_loss(scores, targets, listed(inputs), listed(outputs), blank, zero_infinity);
            });
  implement("_ctc_loss_backward.Tensor", [](T grad, T scores, T targets, T inputs, T outputs, T loss, T alpha,
                                            int64_t blank, bool zero_infinity) {
    return ctc_loss_backward(grad, scores, targets, listed(inputs), listed(outputs), loss, alpha, blank,
                             zero_infinity);
  });
}

}  // namespace
}  // namespace anygpu::backend::losses
