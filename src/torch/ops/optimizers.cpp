#include <ATen/ops/scalar_tensor.h>

#include "kernels/map.h"
#include "math/arithmetic.h"
#include "math/exponential.h"
#include "torch/registry.h"

// Fused optimizers, with one launch for each parameter, and the operators of GradScaler.
namespace anygpu::backend {
namespace {

using List = at::TensorList;
using Optional = const std::optional<Tensor>&;

Tensor as_tensor(double number) { return at::scalar_tensor(number, at::kDouble); }
Tensor as_tensor(const Tensor& tensor) { return tensor.reshape({}); }

// One parameter's step. The function gets (parameter, gradient, states...), and returns them updated.
class Step {
 public:
  Step(std::initializer_list<Tensor> tensors, bool maximize, Optional grad_scale, Optional found_inf)
      : parameter_(*tensors.begin()) {
    expect(is_in(kFloat, parameter_.scalar_type()));
    const bool unscales = grad_scale && grad_scale->defined();
    operands_ = {Operand::option(std::ranges::count_if(tensors, &Tensor::defined)),
                 Operand::option(unscales ? 1 : 0), Operand::option(maximize ? 1 : 0)};
    for (const Tensor& tensor : tensors) {
      if (!tensor.defined()) continue;
      expect(tensor.sizes() == parameter_.sizes());
      operands_.push_back(element(tensor, tensor.dim(), math_dtype(parameter_.scalar_type())));
      if (unscales || &tensor != tensors.begin() + 1) outputs_.push_back(output_of(tensor));
    }
    add(unscales ? as_tensor(*grad_scale) : as_tensor(1.0));
    add(found_inf && found_inf->defined() ? as_tensor(*found_inf) : as_tensor(0.0));
  }

  Step& add(const Tensor& number) {
    return operands_.push_back(element(number, parameter_.dim(), math_dtype(parameter_.scalar_type()))),
           *this;
  }
  Step& add(double number) {
    return operands_.push_back(math_scalar(number, parameter_.scalar_type())), *this;
  }
  Step& flag(bool choice) { return operands_.push_back(Operand::option(choice ? 1 : 0)), *this; }

  // `rule` changes the values in place, and takes its own operands.
  template <void (*rule)(Values&, Arguments&)>
  void run() {
    const auto function = [](Arguments& arguments) {
      Values before(arguments.next().option);
      const bool unscales = arguments.next().option != 0, maximizes = arguments.next().option != 0;
      for (Value& x : before) x = arguments.next();
      const Value scale = arguments.next(), skips = arguments.next() == 1;
      const Value gradient = unscales ? math::divide(before[1], scale) : before[1];
      Values after = before;
      after[1] = maximizes ? -gradient : gradient;
      rule(after, arguments);
      after[1] = gradient;
      for (size_t i = 0; i < after.size(); ++i) after[i] = select(skips, before[i], after[i]);
      if (!unscales) after.erase(after.begin() + 1);
      return after;
    };
    map(queue_of(parameter_), to_dims(parameter_.sizes()), outputs_, {function, operands_});
  }

 private:
  Tensor parameter_;
  Views outputs_;
  Operands operands_;
};

void adam_rule(Values& state, Arguments& arguments) {
  const Value rate = arguments.next(), step = arguments.next(), decay = arguments.next(),
              epsilon = arguments.next();
  const Value fade1 = arguments.next(), fade2 = arguments.next(), log_beta1 = arguments.next(),
              log_beta2 = arguments.next();
  Value &parameter = state[0], &gradient = state[1], &mean = state[2], &square = state[3];
  if (arguments.next().option != 0) {
    parameter = parameter - rate * decay * parameter;
  } else {
    gradient = gradient + decay * parameter;
  }
  mean = fma(fade1, gradient - mean, mean);
  square = fma(fade2, gradient * gradient - square, square);
  if (state.size() > 4) state[4] = math::maximum(state[4], square);
  // 1 - beta^step, without cancellation.
  const Value unbias1 = -math::expm1(log_beta1 * step), unbias2 = -math::expm1(log_beta2 * step);
  parameter = parameter - math::divide(rate * mean,
                                       unbias1 * (math::sqrt(math::divide(state.back(), unbias2)) + epsilon));
}

template <class Rate, bool decoupled>
void adam(List parameters, List grads, List means, List squares, List peaks, List steps, Rate rate,
          double beta1, double beta2, double decay, double epsilon, bool amsgrad, bool maximize,
          Optional grad_scale, Optional found_inf) {
  for (const List list : {grads, means, squares, steps, amsgrad ? peaks : grads})
    expect(list.size() == parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    Step step({parameters[i], grads[i], means[i], squares[i], amsgrad ? peaks[i] : Tensor()}, maximize,
              grad_scale, found_inf);
    step.add(as_tensor(rate)).add(as_tensor(steps[i]));
    for (const double number : {decay, epsilon, 1 - beta1, 1 - beta2, std::log(beta1), std::log(beta2)})
      step.add(number);
    step.flag(decoupled);
    step.run<adam_rule>();
  }
}

void sgd_rule(Values& state, Arguments& arguments) {
  const Value rate = arguments.next(), decay = arguments.next(), momentum = arguments.next(),
              dampening = arguments.next();
  const bool nesterov = arguments.next().option != 0, is_first = arguments.next().option != 0;
  Value direction = state[1] + decay * state[0];
  if (state.size() > 2) {
    state[2] = is_first ? direction : momentum * state[2] + (1 - dampening) * direction;
    direction = nesterov ? direction + momentum * state[2] : state[2];
  }
  state[0] = state[0] - rate * direction;
}

template <class Rate>
void sgd(List parameters, List grads, List velocities, double decay, double momentum, Rate rate,
         double dampening, bool nesterov, bool maximize, bool is_first, Optional grad_scale,
         Optional found_inf) {
  expect(grads.size() == parameters.size() && (velocities.empty() || velocities.size() == parameters.size()));
  for (size_t i = 0; i < parameters.size(); ++i) {
    Step step({parameters[i], grads[i], velocities.empty() ? Tensor() : velocities[i]}, maximize, grad_scale,
              found_inf);
    step.add(as_tensor(rate)).add(decay).add(momentum).add(dampening).flag(nesterov).flag(is_first);
    step.run<sgd_rule>();
  }
}

void unscale(List grads, Tensor& found_inf, const Tensor& inverse_scale) {
  expect(found_inf.numel() == 1 && found_inf.scalar_type() == at::kFloat && inverse_scale.numel() == 1);
  const auto function = [](Value x, Value factor, const Argument& flag) {
    when(!math::is_finite(x), [&] { flag.table.store(0, 1); });
    return x * factor;
  };
  for (const Tensor& grad : grads) expect(is_in(kFloat, grad.scalar_type()));
  for (const Tensor& grad : grads)
    map_into(grad, function,
             {element(grad), element(as_tensor(inverse_scale), grad.dim(), math_dtype(grad.scalar_type())),
              Operand::output_table(output_of(found_inf))});
}

Tensor& update_scale(Tensor& scale, Tensor& streak, const Tensor& found_inf, double growth, double backoff,
                     int64_t interval) {
  expect(scale.scalar_type() == at::kFloat && streak.scalar_type() == at::kInt &&
         found_inf.scalar_type() == at::kFloat);
  const auto function = [](Value current, Value count, Value found, Value up, Value down, Value goal) {
    const Value failed = found != 0, grows = count + 1 == goal;
    return Values{
        select(failed, current * down, select(grows && math::is_finite(current * up), current * up, current)),
        select(failed || grows, 0, count + 1)};
  };
  const Tensor one_scale = as_tensor(scale), one_streak = as_tensor(streak);
  map(queue_of(scale), {}, {output_of(one_scale), output_of(one_streak)},
      {function,
       {element(one_scale), element(one_streak), element(as_tensor(found_inf)), scalar(growth, at::kFloat),
        scalar(backoff, at::kFloat), scalar(interval, at::kInt)}});
  return scale;
}

}  // namespace

ANYGPU_OPERATORS {
  implement("_fused_adam_", adam<double, false>);
  implement("_fused_adam_.tensor_lr", adam<const Tensor&, false>);
  implement("_fused_adamw_", adam<double, true>);
  implement("_fused_adamw_.tensor_lr", adam<const Tensor&, true>);
  implement("_fused_sgd_", sgd<double>);
  implement("_fused_sgd_.tensor_lr", sgd<const Tensor&>);
  implement("_amp_foreach_non_finite_check_and_unscale_", unscale);
  implement("_amp_update_scale_", update_scale);
}

}  // namespace anygpu::backend
