#pragma once

#include "ops/array.h"

// Losses and optimizers.
namespace anygpu::ops {

// In PyTorch's order.
enum class Reduce : uint8_t { None, Mean, Sum };

// Classes lie along axis 1 of the scores, or along their only axis. `weights` may be absent.
struct Labels {
  Array targets, weights;
  int64_t ignored;
};

void nll_loss(const Output& out, const Output& total_weight, const Array& scores, const Labels& labels,
              Reduce reduce);
// `grad`, which for a mean is divided by the total weight, has the targets' shape or one element.
void nll_loss_backward(const Output& out, const Array& grad, const Labels& labels);

// A loss of each (input, target) pair. `parameter` is its beta or delta.
enum class Pairwise : uint8_t { SquaredError, SmoothL1, Huber, CrossEntropy };

void pair_loss(const Output& out, const Array& input, const Array& target, Pairwise loss, double parameter,
               Reduce reduce);
// A pointwise function of (input, target, gradient, parameter, factor).
Function pair_loss_gradient(Pairwise loss);

// For the multilabel hinge loss, over (row, class): by how much the classes that are no label come within the
// margin of each one that is, or else the slopes of that. `repeats` says how often each is a label.
void label_violations(const Output& out, const Array& scores, const Array& repeats, bool as_slopes);

// Connectionist temporal classification, over (time, batch, state). A path's states are the target's labels
// with a blank before, between and after them. The others have no time, and `times` and `states` one column.
struct Paths {
  Array emitted, may_skip, times, states;
};

// The log-probability of reaching each state, or with direction -1, of going on from it to the end.
void sum_paths(const Output& out, const Paths& paths, int direction);

// One parameter's step in one launch, and the arithmetic of loss scaling.

// Numbers that may live on the device are arrays of one element. The last two may be absent.
struct Step {
  Output parameter, gradient;
  Array rate;
  double decay;
  bool maximizes;
  Array grad_scale, found_inf;
};

struct Adam {
  Output mean, square, peak;  // the peak is AMSGrad's, and may be absent
  Array step;
  double beta1, beta2, epsilon;
  bool decouples_decay;
};

struct Sgd {
  Output velocity;  // may be absent
  double momentum, dampening;
  bool nesterov, is_first;
};

struct Adagrad {
  Output squares;
  Array step;
  double rate_decay, epsilon;
};

void take_step(const Step& step, const Adagrad& adagrad);
void take_step(const Step& step, const Adam& adam);
void take_step(const Step& step, const Sgd& sgd);

// Sets `found_inf` to 1 if an element was not finite.
void unscale(const Output& gradient, const Output& found_inf, const Array& inverse_scale);
void update_scale(const Output& scale, const Output& streak, const Array& found_inf, double growth,
                  double backoff, int64_t interval);

}  // namespace anygpu::ops
