#include "math/arithmetic.h"
#include "torch/ops/normalization.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

// Batch norm and group norm, whose parameters belong to the channels on axis 1.
namespace anygpu::backend {
namespace {

using Optional = const std::optional<Tensor>&;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

constexpr AxisSet kAllButChannels = ~AxisSet{2};

// A tensor's view with `leading` as its first axes and ones after them, so that it broadcasts from the front.
Tensor padded_to(const Tensor& tensor, at::DimVector leading, size_t rank) {
  leading.resize(rank, 1);
  return tensor.defined() ? tensor.reshape(leading) : tensor;
}

Tensor per_channel(const Tensor& vector, const Tensor& input) {
  expect(!vector.defined() || vector.numel() == input.size(1));
  return padded_to(vector, {1, input.size(1)}, input.dim());
}

Tensor result_for(const Tensor& input) {
  return empty(input.sizes(), input.options().memory_format(input.suggest_memory_format()));
}

Tensor inverse_deviation(const Tensor& variance, double epsilon) {
  return variance.to(math_dtype(variance.scalar_type())).add(epsilon).rsqrt_();
}

void update_running(const Tensor& running_mean, const Tensor& running_variance, const Tensor& mean,
                    const Tensor& inverse, double count, double momentum, double epsilon) {
  const auto constant = [&](double value) { return scalar(value, mean.scalar_type()); };
  const auto blend_mean = [](Value old, Value now, Value share) { return share * now + (1 - share) * old; };
  const auto blend_variance = [](Value old, Value inverse_now, Value share, Value eps, Value unbias) {
    return share * (math::maximum(math::reciprocal(inverse_now * inverse_now) - eps, 0) * unbias) +
           (1 - share) * old;
  };
  if (running_mean.defined())
    map_into(running_mean, blend_mean, {element(running_mean), element(mean), constant(momentum)});
  if (running_variance.defined())
    map_into(running_variance, blend_variance,
             {element(running_variance), element(inverse), constant(momentum), constant(epsilon),
              constant(count / (count - 1))});
}

Triple batch_norm(const Tensor& input, Optional weight, Optional bias, Optional running_mean,
                  Optional running_variance, bool training, double momentum, double epsilon) {
  expect(input.dim() >= 2 && input.numel() > 0);
  const ScalarType saved_dtype =
      statistics_dtype(input, {given(weight), given(bias), given(running_mean), given(running_variance)});
  const Tensor out = result_for(input), gain = per_channel(given(weight), input),
               shift = per_channel(given(bias), input);
  const Tensor old_mean = per_channel(given(running_mean), input),
               old_variance = per_channel(given(running_variance), input);
  if (!training) {
    expect(old_mean.defined() && old_variance.defined());
    const Tensor inverse = inverse_deviation(old_variance, epsilon),
                 nothing = empty({0}, input.options().dtype(saved_dtype));
    map_into(
        out,
        [](Value x, Value mean, Value factor, Value w, Value b) { return fma((x - mean) * factor, w, b); },
        {element(input), element(old_mean), element(inverse), element_or(gain, 1, input),
         element_or(shift, 0, input)});
    return {out, nothing, nothing.clone()};
  }
  const Tensor mean = empty({input.size(1)}, input.options().dtype(math_dtype(input.scalar_type()))),
               inverse = empty(mean.sizes(), mean.options());
  run_rows(queue_of(input),
           normalizing_program(input, kAllButChannels, gain, shift, epsilon, out, mean, inverse));
  update_running(given(running_mean), given(running_variance), mean, inverse,
                 static_cast<double>(count_along(input, kAllButChannels)), momentum, epsilon);
  return {out, mean.to(saved_dtype), inverse.to(saved_dtype)};
}

Triple batch_norm_backward(const Tensor& grad, const Tensor& input, Optional weight, Optional running_mean,
                           Optional running_variance, Optional saved_mean, Optional saved_inverse,
                           bool training, double epsilon, std::array<bool, 3> wanted) {
  expect(input.dim() >= 2 && grad.sizes() == input.sizes() && grad.dtype() == input.dtype());
  const ScalarType dtype =
      statistics_dtype(input, {given(weight), given(running_mean), given(running_variance)});
  const Tensor mean = given(training ? saved_mean : running_mean),
               spread_of = given(training ? saved_inverse : running_variance);
  expect(mean.defined() && spread_of.defined());
  const Normalized saved = {grad, input, per_channel(mean, input),
                            per_channel(training ? spread_of : inverse_deviation(spread_of, epsilon), input),
                            per_channel(given(weight), input)};
  const Tensor of_weight = empty({input.size(1)}, input.options().dtype(math_dtype(input.scalar_type()))),
               of_bias = empty(of_weight.sizes(), of_weight.options());
  parameter_gradients(saved, kAllButChannels, of_weight, of_bias);
  Tensor of_input;
  if (wanted[0]) {
    // The parameters' gradients are the very sums that the input's needs.
    const auto moving = [](Value upstream, Value inverse, Value w, Value x, Value average, Value weighted,
                           Value plain, Value share) {
      return (upstream - plain * share - (x - average) * inverse * (weighted * share)) * (inverse * w);
    };
    const auto fixed = [](Value upstream, Value inverse, Value w) { return upstream * inverse * w; };
    map_into(
        of_input = result_for(input), training ? Function(moving) : fixed,
        {element(grad), element(saved.inverse_deviation), element_or(saved.weight, 1, input), element(input),
         element(saved.mean), element(per_channel(of_weight, input)), element(per_channel(of_bias, input)),
         scalar(1 / static_cast<double>(count_along(input, kAllButChannels)), of_bias.scalar_type())});
  }
  return {of_input, wanted[1] ? of_weight.to(dtype) : Tensor(), wanted[2] ? of_bias.to(dtype) : Tensor()};
}

// Group norm works over (batch, group, channel in the group, places...).
constexpr AxisSet kWithinGroup = kAllAxes << 2;

Tensor in_groups(const Tensor& tensor, int64_t groups) {
  expect(tensor.dim() >= 2 && groups > 0 && tensor.size(1) % groups == 0);
  return tensor.unflatten(1, {groups, tensor.size(1) / groups});
}

Tensor per_member(const Tensor& vector, const Tensor& grouped) {
  expect(!vector.defined() || vector.numel() == grouped.size(1) * grouped.size(2));
  return padded_to(vector, {1, grouped.size(1), grouped.size(2)}, grouped.dim());
}

Triple group_norm(const Tensor& input, Optional weight, Optional bias, int64_t batch, int64_t, int64_t,
                  int64_t groups, double epsilon) {
  const Tensor x = in_groups(input, groups), out = result_for(input), gain = per_member(given(weight), x),
               shift = per_member(given(bias), x);
  const Tensor mean = empty({batch, groups}, input.options().dtype(statistics_dtype(input, {gain, shift}))),
               inverse = empty(mean.sizes(), mean.options());
  run_rows(queue_of(input),
           normalizing_program(x, kWithinGroup, gain, shift, epsilon, in_groups(out, groups), mean, inverse));
  return {out, mean, inverse};
}

Triple group_norm_backward(const Tensor& grad, const Tensor& input, const Tensor& mean, const Tensor& inverse,
                           Optional weight, int64_t batch, int64_t channels, int64_t, int64_t groups,
                           std::array<bool, 3> wanted) {
  expect(grad.sizes() == input.sizes() && grad.dtype() == input.dtype());
  const Tensor x = in_groups(input, groups);
  const Normalized saved = {in_groups(grad, groups), x, padded_to(mean, {batch, groups}, x.dim()),
                            padded_to(inverse, {batch, groups}, x.dim()), per_member(given(weight), x)};
  const Tensor of_weight = empty({channels}, mean.options()), of_bias = empty({channels}, mean.options());
  Tensor of_input;
  if (wanted[0]) input_gradient(saved, kWithinGroup, in_groups(of_input = result_for(input), groups));
  if (wanted[1] || wanted[2])
    parameter_gradients(saved, ~AxisSet{6}, per_member(of_weight, x), per_member(of_bias, x));
  return {of_input, wanted[1] ? of_weight : Tensor(), wanted[2] ? of_bias : Tensor()};
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  implement("native_batch_norm", batch_norm);
  implement("_native_batch_norm_legit", [](T input, Optional weight, Optional bias, Tensor& mean,
                                           Tensor& variance, bool training, double momentum, double epsilon) {
    return batch_norm(input, weight, bias, mean, variance, training, momentum, epsilon);
  });
  implement("_native_batch_norm_legit.no_stats",
            [](T input, Optional weight, Optional bias, bool training, double momentum, double epsilon) {
              return batch_norm(input, weight, bias, {}, {}, training, momentum, epsilon);
            });
  implement("native_batch_norm_backward", batch_norm_backward);
  implement("native_group_norm", group_norm);
  implement("native_group_norm_backward", group_norm_backward);
  implement("_batch_norm_with_update", [](T input, Optional weight, Optional bias, Tensor& mean,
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
  implement_out("_native_batch_norm_legit.no_stats_out", "_native_batch_norm_legit.no_stats");
  implement_out("native_batch_norm.out", "native_batch_norm");
  implement_out("_native_batch_norm_legit.out", "_native_batch_norm_legit");
  implement_out("_batch_norm_with_update.out", "_batch_norm_with_update");
}

}  // namespace anygpu::backend
