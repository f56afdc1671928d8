#include "ops/training.h"

#include "torch/registry.h"

// Fused optimizers, and the operators of GradScaler.
namespace anygpu::backend::optimizers {
namespace {

using List = at::TensorList;

Array as_number(double number) { return {number, DType::F64}; }
Array as_number(T tensor) {
  if (!tensor.defined()) return {};
  expect_valid(tensor.numel() == 1);
  return tensor.reshape({});
}

// Checks all parameters before the first one moves, or the CPU would move it again.
void expect_steps(List parameters, std::initializer_list<List> lists) {
  for (const List list : lists) {
    expect_valid(list.empty() || list.size() == parameters.size());
    for (size_t i = 0; i < list.size(); ++i) {
      expect_valid(list[i].sizes() == parameters[i].sizes());
      expect_dtype(kFloat, list[i]);
      expect(list[i].scalar_type() != at::kDouble || queue_of(list[i]).target().has(kFloat64), kNoFloat64);
    }
  }
}

template <class Rate, bool decoupled>
void adam(List parameters, List grads, List means, List squares, List peaks, List steps, Rate rate,
          double beta1, double beta2, double decay, double epsilon, bool amsgrad, bool maximize,
          Optional grad_scale, Optional found_inf) {
  for (const List list : {grads, means, squares, steps, amsgrad ? peaks : grads})
    expect_valid(list.size() == parameters.size());
  expect_steps(parameters, {parameters, grads, means, squares, amsgrad ? peaks : List()});
  const Array learning_rate = as_number(rate), scale = as_number(given(grad_scale)),
              overflow = as_number(given(found_inf));
  for (size_t i = 0; i < parameters.size(); ++i) {
    ops::take_step({parameters[i], grads[i], learning_rate, decay, maximize, scale, overflow},
                   ops::Adam{means[i], squares[i], amsgrad ? peaks[i] : Tensor(), as_number(steps[i]), beta1,
                             beta2, epsilon, decoupled});
  }
}

template <class Rate>
void adagrad(List parameters, List grads, List squares, List steps, Rate rate, double rate_decay,
             double decay, double epsilon, bool maximize, Optional grad_scale, Optional found_inf) {
  for (const List list : {grads, squares, steps}) expect_valid(list.size() == parameters.size());
  expect_steps(parameters, {parameters, grads, squares});
  const Array learning_rate = as_number(rate), scale = as_number(given(grad_scale)),
              overflow = as_number(given(found_inf));
  for (size_t i = 0; i < parameters.size(); ++i) {
    ops::take_step({parameters[i], grads[i], learning_rate, decay, maximize, scale, overflow},
                   ops::Adagrad{squares[i], as_number(steps[i]), rate_decay, epsilon});
  }
}

template <class Rate>
void sgd(List parameters, List grads, List velocities, double decay, double momentum, Rate rate,
         double dampening, bool nesterov, bool maximize, bool is_first, Optional grad_scale,
         Optional found_inf) {
  expect_valid(grads.size() == parameters.size());
  expect_steps(parameters, {parameters, grads, velocities});
  const Array learning_rate = as_number(rate), scale = as_number(given(grad_scale)),
              overflow = as_number(given(found_inf));
  for (size_t i = 0; i < parameters.size(); ++i) {
    ops::take_step(
        {parameters[i], grads[i], learning_rate, decay, maximize, scale, overflow},
        ops::Sgd{velocities.empty() ? Tensor() : velocities[i], momentum, dampening, nesterov, is_first});
  }
}

void unscale(List grads, Tensor& found_inf, T inverse_scale) {
  expect_valid(found_inf.numel() == 1 && found_inf.scalar_type() == at::kFloat);
  expect_steps(grads, {grads});
  const Array factor = as_number(inverse_scale);
  for (T grad : grads) ops::unscale(grad, found_inf, factor);
}

Tensor& update_scale(Tensor& scale, Tensor& streak, T found_inf, double growth, double backoff,
                     int64_t interval) {
  expect_valid(scale.scalar_type() == at::kFloat && streak.scalar_type() == at::kInt &&
               found_inf.scalar_type() == at::kFloat);
  ops::update_scale(scale.reshape({}), streak.reshape({}), as_number(found_inf), growth, backoff, interval);
  return scale;
}

ANYGPU_OPERATORS {
  implement("_fused_adam_", adam<double, false>);
  implement("_fused_adam_.tensor_lr", adam<T, false>);
  implement("_fused_adamw_", adam<double, true>);
  implement("_fused_adamw_.tensor_lr", adam<T, true>);
  implement("_fused_adagrad_", adagrad<double>);
  implement("_fused_adagrad_.tensor_lr", adagrad<T>);
  implement("_fused_sgd_", sgd<double>);
  implement("_fused_sgd_.tensor_lr", sgd<const Tensor&>);
  implement("_amp_foreach_non_finite_check_and_unscale_", unscale);
  implement("_amp_update_scale_", update_scale);
}

}  // namespace
}  // namespace anygpu::backend::optimizers
