#include <ATen/native/UnaryOps.h>

#include "ops/elements.h"
#include "ops/sorting.h"
#include "torch/registry.h"

namespace anygpu::backend::random {
namespace {

using Source = std::optional<at::Generator>;
using Base = const at::TensorBase&;
using ops::Distribution;
using ops::Sampler;

// Checks the tensor to fill, and only then moves the generator on.
ops::RandomStream stream_for(Base out, Types types, const Source& generator) {
  expect_dtype(types, out);
  at::assert_no_internal_overlap(out);
  const c10::DeviceIndex device = out.device().index();
  if (queue::Queue& queue = queue_of(out); queue.is_recording())
    return next_recorded_stream(queue, generator_or_default(generator, device));
  if (queue_of(out).is_capturing()) {
    const auto [state, skipped] = next_captured_draw(generator_or_default(generator, device), device);
    const Array pair = bits_of(state, false);
    return {pair.select(0, 0), pair.select(0, 1), skipped};
  }
  const auto [seed, offset] = next_stream(generator, device);
  return {{seed, DType::U64}, {offset, DType::U64}};
}

template <Distribution distribution, Types types = kFloat>
void fill_real(Base self, double first, double second, Source generator) {
  ops::sample(self, stream_for(self, types, generator), distribution, first, second);
}

void uniform(Iter& iter, double from, double to, Source generator) {
  const Operand lowest = scalar(from, iter.dtype()), highest = scalar(to, iter.dtype());
  ops::sample_uniform(iter.output_base(), stream_for(iter.output_base(), kFloat, generator), lowest, highest);
}

void integers(Iter& iter, uint64_t range, int64_t base, Source generator) {
  ops::sample_integers(iter.output_base(), stream_for(iter.output_base(), kReal | kWideUnsigned, generator),
                       range, base);
}

// From zero to the largest integer below which the dtype has no gaps.
void natural_integers(Iter& iter, Source generator) {
  expect_dtype(kReal | kWideUnsigned, iter.dtype());
  const uint64_t range = AT_DISPATCH_V2(
      iter.dtype(), "random_", AT_WRAP([] {
        using Limits = std::numeric_limits<scalar_t>;
        return (uint64_t{2} << (Limits::digits - 1)) + (Limits::is_integer ? 0 : 1);
      }),
      AT_EXPAND(AT_ALL_TYPES), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kBool, at::kHalf, at::kBFloat16);
  integers(iter, range, 0, std::move(generator));
}

void bernoulli_by_tensor(Base self, Base p, Source generator) {
  expect_valid(p.is_floating_point() && at::is_expandable_to(p.sizes(), self.sizes()));
  ops::sample(self, stream_for(self, kReal, generator), Sampler::Bernoulli, Tensor(p).to(self.device()));
}

std::tuple<Tensor, Tensor> dropout(T input, double p, std::optional<bool> train) {
  expect_valid(p >= 0 && p <= 1);
  const Tensor out = at::empty_like(input), mask = at::empty_like(input, at::kBool);
  ops::dropout(out, mask, stream_for(out, kFloat, {}), input, train.value_or(true) ? 1 - p : 1);
  return {out, mask};
}

Tensor dropout_backward(T grad, T mask, double scale) {
  if (!is_in(kFloat, grad.scalar_type()) || grad.sizes() != mask.sizes()) return grad.mul(mask).mul(scale);
  return computed(at::empty_like(grad), ops::dropout_backward, grad, mask, scale);
}

void sample_with_replacement(Tensor& out, T weights, int64_t, Source generator) {
  const Tensor totals = weights.cumsum(-1, math_dtype(weights.scalar_type())).contiguous(),
               total = totals.select(-1, -1);
  ops::assert_true(
      weights.ge(0).all().logical_and_(total.gt(0).logical_and_(total.isfinite()).all()),
      "invalid multinomial distribution: the probabilities must be finite, not negative, and not all zero");
  ops::sample_classes(out, stream_for(out, kInteger, generator), totals);
}

Tensor& random_permutation(int64_t count, Source generator, Tensor& out) {
  expect_valid(count >= 0 && is_in(kSigned, out.scalar_type()));
  // The dtype must hold every number below the count.
  expect_valid(count == 0 || at::arange(std::max<int64_t>(count - 2, 0), count)
                                 .to(out.scalar_type())
                                 .to(at::kLong)
                                 .equal(at::arange(std::max<int64_t>(count - 2, 0), count)));
  out.resize_({count});
  const Tensor keys = empty({count}, out.options().dtype(at::kLong)).random_(std::move(generator));
  ops::sort({}, out, keys, false);
  return out;
}

Tensor sample(Sampler sampler, const Source& generator, T first, T second = {}) {
  Tensor out = empty(first.sizes(), first.options());
  ops::sample(out, stream_for(out, kFloat, generator), sampler, first, second);
  return out;
}

Tensor poisson(T rates, Source generator) {
  ops::assert_true(rates.ge(0).all(), "invalid Poisson rate, expected rate to be non-negative");
  return sample(Sampler::Poisson, generator, rates);
}

Tensor binomial(T count, T chance, Source generator) {
  expect_valid(count.dtype() == chance.dtype() && at::is_expandable_to(chance.sizes(), count.sizes()));
  return sample(Sampler::Binomial, generator, count, chance);
}

// Gamma samples over their sum, kept strictly between 0 and 1.
Tensor dirichlet(T shapes, Source generator) {
  const ScalarType dtype = shapes.scalar_type();
  if (const bool half = dtype == at::kHalf; half || dtype == at::kBFloat16)
    return dirichlet(shapes.to(at::kFloat), generator)
        .clamp_(half ? 0x1p-14 : 0, 1 - (half ? 0x1p-11 : 0x1p-8))
        .to(dtype);
  expect_valid(dtype == at::kFloat || dtype == at::kDouble);
  const bool wide = dtype == at::kDouble;
  return sample(Sampler::LogGamma, generator, shapes)
      .softmax(-1)
      .clamp_(wide ? DBL_MIN : FLT_MIN, 1 - (wide ? DBL_EPSILON : FLT_EPSILON) / 2);
}

Tensor rrelu(T self, Tensor& noise, S lower, S upper, bool training, Source generator) {
  expect_valid(is_in(kFloat, self.scalar_type()) && noise.sizes() == self.sizes());
  if (!training) return at::leaky_relu(self.contiguous(), (lower.toDouble() + upper.toDouble()) / 2);
  noise.uniform_(lower.toDouble(), upper.toDouble(), std::move(generator))
      .masked_fill_(self.le(0).logical_not_(), 1);
  return self.mul(noise).contiguous();
}

ANYGPU_OPERATORS {
  using enum Distribution;
  implement_stub(native::uniform_stub, uniform);
  implement_stub(native::normal_stub, fill_real<Normal>);
  implement_stub(native::log_normal_stub, [](Iter& iter, double mean, double deviation, Source source) {
    fill_real<LogNormal>(iter.output_base(), mean, deviation, std::move(source));
  });
  implement_stub(native::cauchy_stub, [](Iter& iter, double median, double sigma, Source source) {
    fill_real<Cauchy>(iter.output_base(), median, sigma, std::move(source));
  });
  implement_stub(native::exponential_stub, [](Iter& iter, double rate, Source source) {
    fill_real<Exponential>(iter.output_base(), rate, 0, std::move(source));
  });
  implement_stub(native::geometric_stub, [](Iter& iter, double p, Source source) {
    fill_real<Geometric, kSigned>(iter.output_base(), -std::log1p(-p), 0, std::move(source));
  });
  implement_stub(native::bernoulli_scalar_stub, [](Base self, double p, Source source) {
    fill_real<Bernoulli, kReal>(self, p, 0, std::move(source));
  });
  implement_stub(native::bernoulli_tensor_stub, bernoulli_by_tensor);
  implement_stub(native::random_from_to_stub, integers);
  implement_stub(native::random_full_64_bits_range_stub,
                 [](Iter& iter, Source source) { integers(iter, 0, 0, std::move(source)); });
  implement_stub(native::random_stub, natural_integers);

  implement("uniform_", native::uniform_);
  implement("normal_", native::normal_);
  implement("log_normal_", native::log_normal_);
  implement("cauchy_", native::cauchy_);
  implement("exponential_", native::exponential_);
  implement("geometric_", native::geometric_);
  implement("bernoulli_.float", overload<Tensor&, double, Source>(native::bernoulli_));
  implement("bernoulli_.Tensor", overload<Tensor&, T, Source>(native::bernoulli_));
  implement("bernoulli.out", native::bernoulli_out);
  implement("random_", overload<Tensor&, Source>(native::random_));
  implement("random_.to", overload<Tensor&, int64_t, Source>(native::random_));
  implement("random_.from", overload<Tensor&, int64_t, std::optional<int64_t>, Source>(native::random_));
  implement_with_out("normal.Tensor_float", overload<T, double, Source>(native::normal));
  implement_with_out("normal.float_Tensor", overload<double, T, Source>(native::normal));
  implement_with_out("normal.Tensor_Tensor", overload<T, T, Source>(native::normal));

  implement("native_dropout", dropout);
  implement("native_dropout_backward", dropout_backward);

  implement("randperm.generator_out", random_permutation);
  implement_stub(native::multinomial_with_replacement_stub, sample_with_replacement);
  implement("multinomial", native::multinomial);
  implement("multinomial.out", native::multinomial_out);
  implement("poisson", poisson);
  implement("binomial", binomial);
  implement("_sample_dirichlet", dirichlet);
  implement("_standard_gamma",
            [](T shapes, Source generator) { return sample(Sampler::Gamma, generator, shapes); });
  implement("_standard_gamma_grad", [](T shapes, T samples) {
    return map_floats({}, {shapes, samples}, Function::looping(math::gamma_sample_slope, 2));
  });
  implement("_dirichlet_grad", [](T samples, T shapes, T totals) {
    return map_floats({}, {samples, shapes, totals}, Function::looping(math::beta_sample_slope, 2));
  });
  implement_with_out("rrelu_with_noise", rrelu);
  implement("rrelu_with_noise_",
            [](Tensor& self, Tensor& noise, S lower, S upper, bool training, Source generator) -> Tensor& {
              return self.copy_(rrelu(self, noise, lower, upper, training, std::move(generator)));
            });
}

}  // namespace
}  // namespace anygpu::backend::random
