#include "torch/registry.h"

// The steps of nn.SyncBatchNorm, between which the ranks exchange their statistics. They are made of the
// plain batch norm's kernels. Channels lie along axis 1, and statistics are float32 for a 16-bit input.
namespace anygpu::backend::sync_batch_norm {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

ScalarType statistics_dtype(T input) {
  TORCH_CHECK(input.dim() >= 2 && is_in(kFloat, input.scalar_type()),
              "batch norm needs a floating-point input with at least 2 dimensions, but got ", input.dtype(),
              " of shape ", input.sizes());
  return math_dtype(input.scalar_type());
}

// A value for each channel. An absent vector stands for `otherwise`.
Tensor per_channel(T vector, T input, double otherwise = 1) {
  const at::TensorOptions options = input.options().dtype(statistics_dtype(input));
  if (!vector.defined()) return at::full({input.size(1)}, otherwise, options);
  TORCH_CHECK(vector.numel() == input.size(1), "expected a value for each of ", input.size(1),
              " channels, but got ", vector.numel());
  return vector.to(options.dtype()).flatten();
}

Pair mean_and_variance(T input) {
  const ScalarType dtype = statistics_dtype(input);
  at::DimVector shared = {0};
  for (int64_t axis = 2; axis < input.dim(); ++axis) shared.push_back(axis);
  const auto [variance, mean] = at::var_mean(input.to(dtype), shared, Scalar(0));
  return {mean, variance};
}

void update(T running, T now, double momentum) {
  if (running.defined()) running.copy_(now.mul(momentum).add_(running.to(now.dtype()), 1 - momentum));
}

Pair local_statistics(T input, double epsilon) {
  const auto [mean, variance] = mean_and_variance(input);
  return {mean, variance.add_(epsilon).rsqrt_()};
}

Pair update_statistics(T input, Optional running_mean, Optional running_variance, double momentum) {
  const auto [mean, variance] = mean_and_variance(input);
  TORCH_CHECK(input.numel() > 0,
              "input tensor must have at least one element, but got input_sizes = ", input.sizes());
  const double count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
  update(given(running_mean), mean, momentum);
  update(given(running_variance), variance.mul(count / (count - 1)), momentum);
  const ScalarType dtype = (given(running_mean).defined() ? given(running_mean) : input).scalar_type();
  return {mean.to(dtype), variance.to(dtype)};
}

// `means` and `inverses` have a row for each rank. That of a rank without elements may hold anything.
Pair joint_statistics(T input, T means, T inverses, Optional running_mean, Optional running_variance,
                      double momentum, double epsilon, T counts) {
  TORCH_CHECK(means.dim() == 2 && means.sizes() == inverses.sizes() && counts.numel() == means.size(0),
              "expected a count, a row of means and a row of inverse deviations for each rank");
  const ScalarType dtype = math_dtype((means.is_floating_point() ? means : input).scalar_type());
  const Tensor sizes = counts.to(dtype).reshape({-1, 1}), total = sizes.sum(), shares = sizes.div(total);
  const auto average = [&](T values) { return values.mul(shares).masked_fill_(sizes.eq(0), 0).sum(0); };
  const Tensor mean = average(means.to(dtype)),
               within = inverses.to(dtype).reciprocal().square_().sub_(epsilon).clamp_min_(0),
               variance = average(within.add(means.sub(mean).square_()));
  update(given(running_mean), mean, momentum);
  update(given(running_variance), variance.mul(total.div(total.sub(1))), momentum);
  return {mean, variance.add(epsilon).rsqrt_()};
}

Tensor normalize(T input, Optional weight, Optional bias, T mean, T inverse, double) {
  const Tensor gain = per_channel(given(weight), input).mul(per_channel(inverse, input));
  return std::get<0>(at::native_batch_norm(input, gain, per_channel(given(bias), input, 0),
                                           per_channel(mean, input), per_channel({}, input), false, 0, 0));
}

// The sums of the gradient and of its product with input - mean, and then the parameters' gradients.
std::tuple<Tensor, Tensor, Tensor, Tensor> local_sums(T grad, T input, T mean, T inverse, Optional weight,
                                                      bool for_input, bool for_weight, bool for_bias) {
  const Tensor ones = per_channel({}, input);
  const auto [unused, weighted, plain] = at::native_batch_norm_backward(
      grad, input, ones, {}, {}, per_channel(mean, input), ones, true, 0, {false, true, true});
  const ScalarType dtype = (given(weight).defined() ? given(weight) : ones).scalar_type();
  return {for_input ? plain : Tensor(), for_input ? weighted : Tensor(),
          for_weight ? weighted.mul(per_channel(inverse, input)).to(dtype) : Tensor(),
          for_bias ? plain.to(dtype, false, true) : Tensor()};
}

Tensor input_gradient(T grad, T input, T mean, T inverse, Optional weight, T plain, T weighted, T counts) {
  const ScalarType dtype = statistics_dtype(input);
  at::DimVector along(input.dim(), 1);
  along[1] = input.size(1);
  const auto laid = [&](T vector) { return per_channel(vector, input).view(along); };
  const Tensor total = counts.sum().to(dtype), gain = laid(given(weight)).mul(laid(inverse)),
               drift = laid(plain).div(total), slope = laid(weighted).div(total).mul_(laid(inverse).square());
  return input.to(dtype)
      .sub(laid(mean))
      .mul_(slope.neg())
      .add_(grad)
      .sub_(drift)
      .mul_(gain)
      .to(input.dtype());
}

ANYGPU_OPERATORS {
  implement("batch_norm_stats", local_statistics);
  implement("batch_norm_update_stats", update_statistics);
  implement("batch_norm_gather_stats_with_counts", joint_statistics);
  implement("batch_norm_gather_stats",
            [](T input, T means, T inverses, Optional running_mean, Optional running_variance,
               double momentum, double epsilon, int64_t count) {
              return joint_statistics(input, means, inverses, running_mean, running_variance, momentum,
                                      epsilon, means.new_full({means.size(0)}, count, at::kLong));
            });
  implement_with_out("batch_norm_elemt", normalize);
  implement("batch_norm_backward_reduce", local_sums);
  implement("batch_norm_backward_elemt", input_gradient);
}

}  // namespace
}  // namespace anygpu::backend::sync_batch_norm
