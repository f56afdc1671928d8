#include "ops/training.h"

#include "ops/domain.h"

// The rules have the CPU's order of operations, which decides what overflows, and what an infinity becomes.
namespace anygpu::ops {
namespace {

// What all optimizers share, inside a kernel.
struct Common {
  Common(Domain& each, const Step& step) : maximizes(step.maximizes) {
    const DType exact = math_dtype(step.parameter.dtype);
    parameter = each.element(step.parameter, exact);
    scaled = each.element(step.gradient, exact);
    if (step.grad_scale.exists()) scale = each.element(step.grad_scale, exact);
    found_inf = each.element(step.found_inf.or_else(0, exact), exact);
    rate = each.element(step.rate, exact);
    decay = each.number(step.decay, exact);
  }

  Value unscaled() const { return scale.exists() ? divide(scaled, scale) : scaled; }
  Value gradient() const { return maximizes ? -unscaled() : unscaled(); }
  // No decay is no arithmetic, since zero times an infinite parameter is NaN.
  Value decayed_gradient() const {
    return select(is_zero(decay), gradient(), fma(decay, parameter, gradient()));
  }

  // The parameter, the gradient if it was scaled, and the states that exist. An overflow changes none.
  Values results(Value moved, std::initializer_list<std::pair<Input, Value>> states) const {
    const auto unless_skipped = [&](Value before, Value after) {
      return select(found_inf == 1, before, after);
    };
    Values all = {unless_skipped(parameter, moved)};
    if (scale.exists()) all.push_back(unless_skipped(scaled, unscaled()));
    for (const auto& [before, after] : states) {
      if (before.exists()) all.push_back(unless_skipped(before, after));
    }
    return all;
  }

  bool maximizes;
  Input parameter, scaled, scale, found_inf, rate, decay;
};

Array gradient_output(const Step& step) { return step.grad_scale.exists() ? step.gradient : Output(); }

}  // namespace

void take_step(const Step& step, const Adam& adam) {
  const DType exact = math_dtype(step.parameter.dtype);
  Domain each(step.parameter);
  const Common in(each, step);
  const Input old_mean = each.element(adam.mean, exact), old_square = each.element(adam.square, exact),
              old_peak = adam.peak.exists() ? each.element(adam.peak, exact) : Input(),
              count = each.element(adam.step, exact), epsilon = each.number(adam.epsilon, exact),
              fade1 = each.number(1 - adam.beta1, exact), fade2 = each.number(1 - adam.beta2, exact),
              beta2 = each.number(adam.beta2, exact), log_beta1 = each.number(std::log(adam.beta1), exact),
              log_beta2 = each.number(std::log(adam.beta2), exact);
  each.map({step.parameter, gradient_output(step), adam.mean, adam.square, adam.peak},
           [=, decoupled = adam.decouples_decay] {
             const Value start = decoupled ? in.parameter * (1 - in.rate * in.decay) : in.parameter,
                         gradient = decoupled ? in.gradient() : in.decayed_gradient(),
                         near_mean = fade1 < 0.5;
             const Value mean = fma(select(near_mean, fade1, fade1 - 1), gradient - old_mean,
                                    select(near_mean, old_mean, gradient)),
                         square = fma(fade2 * gradient, gradient, old_square * beta2),
                         peak = old_peak.exists() ? maximum(old_peak, square) : square;
             // 1 - beta^step, without cancellation.
             const Value unbias1 = -expm1(log_beta1 * count), root_unbias2 = sqrt(-expm1(log_beta2 * count));
             const Value change =
                 divide(in.rate * root_unbias2 * mean, unbias1 * fma(epsilon, root_unbias2, sqrt(peak)));
             return in.results(start - change, {{old_mean, mean}, {old_square, square}, {old_peak, peak}});
           });
}

void take_step(const Step& step, const Adagrad& adagrad) {
  const DType exact = math_dtype(step.parameter.dtype);
  Domain each(step.parameter);
  const Common in(each, step);
  const Input old_squares = each.element(adagrad.squares, exact), count = each.element(adagrad.step, exact),
              rate_decay = each.number(adagrad.rate_decay, exact),
              epsilon = each.number(adagrad.epsilon, exact);
  each.map({step.parameter, gradient_output(step), adagrad.squares}, [=] {
    const Value gradient = in.decayed_gradient(), squares = fma(gradient, gradient, old_squares),
                rate = divide(in.rate, fma(count - 1, rate_decay, 1));
    return in.results(in.parameter - divide(rate * gradient, sqrt(squares) + epsilon),
                      {{old_squares, squares}});
  });
}

void take_step(const Step& step, const Sgd& sgd) {
  const DType exact = math_dtype(step.parameter.dtype);
  Domain each(step.parameter);
  const Common in(each, step);
  const Input old = sgd.velocity.exists() ? each.element(sgd.velocity, exact) : Input(),
              momentum = each.number(sgd.momentum, exact), undamped = each.number(1 - sgd.dampening, exact);
  each.map({step.parameter, gradient_output(step), sgd.velocity}, [=, nesterov = sgd.nesterov,
                                                                   is_first = sgd.is_first] {
    const Value gradient = in.decayed_gradient(),
                velocity = is_first || !old.exists() ? gradient : momentum * old + undamped * gradient,
                direction = nesterov && old.exists() ? gradient + momentum * velocity : velocity;
    return in.results(in.parameter - in.rate * direction, {{old, velocity}});
  });
}

void unscale(const Output& gradient, const Output& found_inf, const Array& inverse_scale) {
  Domain each(gradient);
  const Input x = each.element(gradient), factor = each.element(inverse_scale, math_dtype(gradient.dtype));
  each.map({gradient}, [=, flag = each.output_table(found_inf)] {
    when(!is_finite(x), [&] { flag.store(0, 1); });
    return x * factor;
  });
}

void update_scale(const Output& scale, const Output& streak, const Array& found_inf, double growth,
                  double backoff, int64_t interval) {
  Domain once(scale);
  const Input current = once.element(scale), count = once.element(streak), found = once.element(found_inf),
              up = once.number(growth, DType::F32), down = once.number(backoff, DType::F32),
              goal = once.number(interval, DType::I32);
  once.map({scale, streak}, [=] {
    const Value failed = found != 0, grows = count + 1 == goal;
    return Values{
        select(failed, current * down, select(grows && is_finite(current * up), current * up, current)),
        select(failed || grows, 0, count + 1)};
  });
}

}  // namespace anygpu::ops
