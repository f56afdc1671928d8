#include <ATen/core/Reduction.h>
#include <ATen/native/LossMulti.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/zeros_like.h>

#include "torch/registry.h"

// Hinge losses over many classes, composed of other operators.
namespace anygpu::backend {
namespace {

using Optional = const std::optional<Tensor>&;

Tensor reduced(const Tensor& losses, const Tensor& input, int64_t reduction) {
  if (reduction == at::Reduction::None && input.dim() == 2) return losses;
  return reduction == at::Reduction::Mean ? losses.mean() : losses.sum();
}

// The gradient of `input`, given each loss's slopes.
Tensor scaled(const Tensor& slopes, const Tensor& grad, const Tensor& input, int64_t reduction) {
  const int64_t count = reduction == at::Reduction::Mean ? slopes.numel() : slopes.size(1);
  return slopes.div(count).mul_(grad.reshape({-1, 1})).view(input.sizes());
}

// By how much each wrong class comes within the margin of the right one.
struct Violations {
  Violations(const Tensor& input, const Tensor& target, const Scalar& power, const Scalar& margin,
             Optional weight) {
    int64_t rows = 0, classes = 0;
    at::native::multi_margin_loss_shape_check(rows, classes, input.dim(), input, target, weight);
    expect((power.equal(1) || power.equal(2)) && is_in(kFloat, input.scalar_type()) &&
           target.scalar_type() == at::kLong);
    const Tensor x = input.reshape({rows, classes});
    labels = target.reshape({rows, 1});
    amounts = x.add(at::rsub(x.gather(1, labels), margin)).clamp_min_(0).scatter_(1, labels, 0);
    weights = given(weight).defined() ? weight.value().take(labels) : at::ones({}, x.options());
  }

  Tensor labels, amounts, weights;
};

Tensor multi_margin(const Tensor& input, const Tensor& target, const Scalar& power, const Scalar& margin,
                    Optional weight, int64_t reduction) {
  const Violations found(input, target, power, margin, weight);
  const Tensor losses = found.amounts.pow(power).mul_(found.weights).mean(1);
  return reduction == at::Reduction::None && target.dim() > 0 ? losses : reduced(losses, input, reduction);
}

Tensor multi_margin_backward(const Tensor& grad, const Tensor& input, const Tensor& target,
                             const Scalar& power, const Scalar& margin, Optional weight, int64_t reduction) {
  const Violations found(input, target, power, margin, weight);
  const Tensor slopes = (power.equal(1) ? found.amounts.sign() : found.amounts.mul(2)).mul_(found.weights);
  return scaled(slopes.scatter(1, found.labels, slopes.sum(1, true).neg_()), grad, input, reduction);
}

// A row's labels end at its first -1.
struct LabelViolations {
  LabelViolations(const Tensor& input, const Tensor& target) {
    int64_t rows = 0, classes = 0;
    at::native::multilabel_margin_loss_shape_check(rows, classes, input.dim(), input, target);
    expect(is_in(kFloat, input.scalar_type()) && target.scalar_type() == at::kLong);
    const Tensor x = input.reshape({rows, classes}), listed = target.reshape(x.sizes());
    assert_on_device(listed.ge(-1).logical_and_(listed.lt(classes)).all(),
                     "multilabel_margin_loss: a target is out of range");
    const Tensor counts = listed.lt(0).cumsum(1).eq(0).to(x.scalar_type());
    repeats = at::zeros_like(counts).scatter_add_(1, listed.clamp(0, classes - 1), counts);
    // Over (row, right class, wrong class).
    const Tensor ignored = repeats.eq(0).unsqueeze(2).logical_or(repeats.gt(0).unsqueeze(1));
    amounts = at::rsub(x, 1).unsqueeze(2).add(x.unsqueeze(1)).clamp_min_(0).masked_fill_(ignored, 0);
  }

  Tensor repeats, amounts;
};

std::tuple<Tensor, Tensor> multilabel_margin(const Tensor& input, const Tensor& target, int64_t reduction) {
  const LabelViolations found(input, target);
  return {reduced(found.amounts.sum(2).mul_(found.repeats).mean(1), input, reduction),
          found.repeats.sign().view(target.sizes())};
}

Tensor multilabel_margin_backward(const Tensor& grad, const Tensor& input, const Tensor& target,
                                  int64_t reduction, const Tensor&) {
  const LabelViolations found(input, target);
  const Tensor pairs = found.amounts.sign().mul_(found.repeats.unsqueeze(2));
  return scaled(pairs.sum(1).sub_(pairs.sum(2)), grad, input, reduction);
}

}  // namespace

ANYGPU_OPERATORS {
  implement("multi_margin_loss", multi_margin);
  implement("multi_margin_loss_backward", multi_margin_backward);
  implement("multilabel_margin_loss_forward", multilabel_margin);
  implement("multilabel_margin_loss_backward", multilabel_margin_backward);
  implement_out("multi_margin_loss.out", "multi_margin_loss");
  implement_out("multilabel_margin_loss_forward.output", "multilabel_margin_loss_forward");
}

}  // namespace anygpu::backend
