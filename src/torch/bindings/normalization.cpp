#include "ops/normalization.h"
#include <ATen/native/layer_norm.h>
#include "torch/registry.h"

namespace anygpu::backend::normalization {
namespace {

using Triple = std::tuple<Tensor, Tensor, Tensor>;
using enum ops::Softmax;

// Layer norm, and batch and group norm, whose parameters belong to the channels on axis 1.

// The dtype of the saved statistics: that of the parameters, which may be float32 for a 16-bit input.
ScalarType statistics_dtype(T input, at::TensorList parameters) {
  std::optional<ScalarType> dtype;
  for (T parameter : parameters) {
    if (!parameter.defined()) continue;
    expect_valid(!dtype || dtype == parameter.scalar_type());
    dtype = parameter.scalar_type();
  }
  const ScalarType found = dtype.value_or(input.scalar_type());
  expect_dtype(kFloat, input);
  expect_valid(found == input.scalar_type() || found == math_dtype(input.scalar_type()));
  return found;
}

// It holds the tensors that reshaping may have made.
struct Saved {
  operator ops::Normalized() const {
    for (T statistic : {mean, inverse_deviation}) statistics_dtype(input, statistic);
    return {grad, input, mean, inverse_deviation, weight};
  }

  Tensor grad, input, mean, inverse_deviation, weight;
};

AxisSet last_axes(T input, IntArrayRef shape) { return axes_from(input.dim() - shape.size()); }

Triple layer_norm(T input, IntArrayRef shape, Optional weight, Optional bias, double epsilon) {
  const auto [rows, length] = native::_check_layer_norm_inputs(input, shape, given(weight), given(bias));
  expect(length > 0 || rows == 0, "the rows are empty");
  const AxisSet axes = last_axes(input, shape);
  const at::TensorOptions options =
      input.options().dtype(statistics_dtype(input, {given(weight), given(bias)}));
  const Tensor out = empty(input.sizes(), input.options()),
               mean = empty(reduced_shape(input, axes, true), options),
               inverse = empty(mean.sizes(), options);
  ops::normalize(out, {mean, inverse}, input, axes, {weight, bias}, epsilon);
  return {out, mean, inverse};
}

Triple layer_norm_backward(T grad, T input, IntArrayRef shape, T mean, T inverse, Optional weight,
                           Optional bias, std::array<bool, 3> wanted) {
  native::_check_layer_norm_inputs(input, shape, given(weight), given(bias));
  expect_valid(grad.sizes() == input.sizes() && grad.dtype() == input.dtype());
  const AxisSet axes = last_axes(input, shape);
  const at::DimVector rows = reduced_shape(input, axes, true);
  const Saved saved = {grad, input, mean.reshape(rows), inverse.reshape(rows), given(weight)};
  const at::TensorOptions options =
      input.options().dtype(statistics_dtype(input, {given(weight), given(bias)}));
  Tensor of_input, of_weight, of_bias;
  if (wanted[0]) ops::input_gradient(of_input = empty(input.sizes(), input.options()), saved, axes);
  if (wanted[1] || wanted[2])
    ops::parameter_gradients(of_weight = empty(shape, options), of_bias = empty(shape, options), saved,
                             ~axes);
  return {of_input, wanted[1] ? of_weight : Tensor(), wanted[2] ? of_bias : Tensor()};
}

constexpr AxisSet kAllButChannels = ~only_axis(1);

// A tensor's view with `leading` as its first axes and ones after them, so that it broadcasts from the front.
Tensor padded_to(T tensor, at::DimVector leading, size_t rank) {
  leading.resize(rank, 1);
  return tensor.defined() ? tensor.reshape(leading) : tensor;
}

Tensor per_channel(T vector, T input) {
  expect_valid(!vector.defined() || vector.numel() == input.size(1));
  return padded_to(vector, {1, input.size(1)}, input.dim());
}

Tensor result_for(T input) {
  return empty(input.sizes(), input.options().memory_format(input.suggest_memory_format()));
}

Tensor inverse_deviation(T variance, double epsilon) {
  return variance.to(math_dtype(variance.scalar_type())).add(epsilon).rsqrt_();
}

Triple batch_norm(T input, Optional weight, Optional bias, Optional running_mean, Optional running_variance,
                  bool training, double momentum, double epsilon) {
  expect(input.dim() >= 2 && input.numel() > 0, "the input has no channels or no elements");
  const ScalarType saved_dtype =
      statistics_dtype(input, {given(weight), given(bias), given(running_mean), given(running_variance)});
  const Tensor out = result_for(input), gain = per_channel(given(weight), input),
               shift = per_channel(given(bias), input);
  const Tensor old_mean = per_channel(given(running_mean), input),
               old_variance = per_channel(given(running_variance), input);
  if (!training) {
    expect_valid(old_mean.defined() && old_variance.defined());
    const Tensor inverse = inverse_deviation(old_variance, epsilon),
                 nothing = empty({0}, input.options().dtype(saved_dtype));
    ops::normalize(out, input, old_mean, inverse, {gain, shift});
    return {out, nothing, nothing.clone()};
  }
  const Tensor mean = empty({input.size(1)}, input.options().dtype(math_dtype(input.scalar_type()))),
               inverse = empty(mean.sizes(), mean.options()),
               variance = old_variance.defined() ? empty(mean.sizes(), mean.options()) : Tensor();
  ops::normalize(out, {mean, inverse, variance}, input, kAllButChannels, {gain, shift}, epsilon);
  const auto count = static_cast<double>(Array(input).count_along(kAllButChannels));
  if (old_mean.defined()) ops::blend(given(running_mean), mean, 1, momentum);
  if (old_variance.defined()) ops::blend(given(running_variance), variance, count / (count - 1), momentum);
  return {out, mean.to(saved_dtype), inverse.to(saved_dtype)};
}

Triple batch_norm_backward(T grad, T input, Optional weight, Optional running_mean, Optional running_variance,
                           Optional saved_mean, Optional saved_inverse, bool training, double epsilon,
                           std::array<bool, 3> wanted) {
  expect_valid(input.dim() >= 2 && grad.sizes() == input.sizes() && grad.dtype() == input.dtype());
  const ScalarType dtype =
      statistics_dtype(input, {given(weight), given(running_mean), given(running_variance)});
  const Tensor mean = given(training ? saved_mean : running_mean),
               spread_of = given(training ? saved_inverse : running_variance);
  expect_valid(mean.defined() && spread_of.defined());
  const Saved saved = {grad, input, per_channel(mean, input),
                       per_channel(training ? spread_of : inverse_deviation(spread_of, epsilon), input),
                       per_channel(given(weight), input)};
  const Tensor of_weight = empty({input.size(1)}, input.options().dtype(math_dtype(input.scalar_type()))),
               of_bias = empty(of_weight.sizes(), of_weight.options());
  ops::parameter_gradients(of_weight, of_bias, saved, kAllButChannels);
  Tensor of_input;
  if (wanted[0]) {
    const ops::Affine sums = {per_channel(of_weight, input), per_channel(of_bias, input)};
    ops::input_gradient(of_input = result_for(input), saved, training ? sums : ops::Affine());
  }
  return {of_input, wanted[1] ? of_weight.to(dtype) : Tensor(), wanted[2] ? of_bias.to(dtype) : Tensor()};
}

// Group norm works over (batch, group, channel in the group, places...).
constexpr AxisSet kWithinGroup = axes_from(2);

Tensor in_groups(T tensor, int64_t groups) {
  expect_valid(tensor.dim() >= 2 && groups > 0 && tensor.size(1) % groups == 0);
  return tensor.unflatten(1, {groups, tensor.size(1) / groups});
}

Tensor per_member(T vector, T grouped) {
  expect_valid(!vector.defined() || vector.numel() == grouped.size(1) * grouped.size(2));
  return padded_to(vector, {1, grouped.size(1), grouped.size(2)}, grouped.dim());
}

Triple group_norm(T input, Optional weight, Optional bias, int64_t batch, int64_t, int64_t, int64_t groups,
                  double epsilon) {
  const Tensor x = in_groups(input, groups), out = result_for(input), gain = per_member(given(weight), x),
               shift = per_member(given(bias), x);
  const Tensor mean = empty({batch, groups}, input.options().dtype(statistics_dtype(input, {gain, shift}))),
               inverse = empty(mean.sizes(), mean.options());
  ops::normalize(in_groups(out, groups), {mean, inverse}, x, kWithinGroup, {gain, shift}, epsilon);
  return {out, mean, inverse};
}

Triple group_norm_backward(T grad, T input, T mean, T inverse, Optional weight, int64_t batch,
                           int64_t channels, int64_t, int64_t groups, std::array<bool, 3> wanted) {
  expect_valid(grad.sizes() == input.sizes() && grad.dtype() == input.dtype() &&
               is_in(kFloat, input.scalar_type()));
  const Tensor x = in_groups(input, groups);
  statistics_dtype(input, given(weight));
  const Saved saved = {in_groups(grad, groups), x, padded_to(mean, {batch, groups}, x.dim()),
                       padded_to(inverse, {batch, groups}, x.dim()), per_member(given(weight), x)};
  const Tensor of_weight = empty({channels}, mean.options()), of_bias = empty({channels}, mean.options());
  Tensor of_input;
  if (wanted[0]) ops::input_gradient(in_groups(of_input = result_for(input), groups), saved, kWithinGroup);
  if (wanted[1] || wanted[2])
    ops::parameter_gradients(per_member(of_weight, x), per_member(of_bias, x), saved,
                             ~(only_axis(1) | only_axis(2)));
  return {of_input, wanted[1] ? of_weight : Tensor(), wanted[2] ? of_bias : Tensor()};
}

void softmax(T out, T self, int64_t dim, ops::Softmax flavour) {
  expect_valid(self.is_floating_point());
  expect_dtype(kFloat, out);
  ops::softmax(out, self, axes_of(out, dim), flavour);
}

template <ops::Softmax flavour, class Forward, class Backward>
void add_softmax() {
  structured<Forward>([](auto& op, T self, int64_t dim, bool) { softmax(op.out(), self, dim, flavour); });
  structured<Backward>([](auto& op, T grad, T result, int64_t dim, ScalarType) {
    expect_valid(grad.sizes() == result.sizes() && grad.dtype() == result.dtype() &&
                 grad.is_floating_point());
    expect_dtype(kFloat, op.out());
    ops::softmax_backward(op.out(), grad, result, axes_of(grad, dim), flavour);
  });
}

ANYGPU_OPERATORS {
  implement("native_layer_norm", layer_norm);
  implement("native_layer_norm_backward", layer_norm_backward);
  implement_with_out("native_batch_norm", batch_norm);
  implement_with_out("_native_batch_norm_legit",
                     [](T input, Optional weight, Optional bias, Tensor& mean, Tensor& variance,
                        bool training, double momentum, double epsilon) {
                       return batch_norm(input, weight, bias, mean, variance, training, momentum, epsilon);
                     });
  implement_with_out("_native_batch_norm_legit.no_stats", [](T input, Optional weight, Optional bias,
                                                             bool training, double momentum, double epsilon) {
    return batch_norm(input, weight, bias, {}, {}, training, momentum, epsilon);
  });
  implement("native_batch_norm_backward", batch_norm_backward);
  implement("native_group_norm", group_norm);
  implement("native_group_norm_backward", group_norm_backward);
  implement_with_out("_batch_norm_with_update", [](T input, Optional weight, Optional bias, Tensor& mean,
                                                   Tensor& variance, double momentum, double epsilon) {
    return std::tuple_cat(batch_norm(input, weight, bias, mean, variance, true, momentum, epsilon),
                          std::tuple(empty({0}, input.options().dtype(at::kByte))));
  });
  implement("batch_norm_backward",
            [](T grad, T input, T weight, Optional running_mean, Optional running_variance, Optional mean,
               Optional inverse, bool training, double epsilon, std::array<bool, 3> wanted, T) {
              return batch_norm_backward(grad, input, weight, running_mean, running_variance, mean, inverse,
                                         training, epsilon, wanted);
            });

  add_softmax<Plain, structured__softmax, structured__softmax_backward_data>();
  add_softmax<Log, structured__log_softmax, structured__log_softmax_backward_data>();
  implement("_safe_softmax", [](T self, int64_t dim, std::optional<ScalarType> dtype) {
    return computed(empty(self.sizes(), self.options().dtype(dtype.value_or(self.scalar_type()))), softmax,
                    self, dim, Safe);
  });
}

}  // namespace
}  // namespace anygpu::backend::normalization
