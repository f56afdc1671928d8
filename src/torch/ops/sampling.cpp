#include <ATen/native/UnaryOps.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/multinomial_native.h>

#include <cfloat>

#include "kernels/map.h"
#include "math/arithmetic.h"
#include "torch/ops/random.h"
#include "torch/ops/sorting.h"
#include "torch/registry.h"

// Random operators whose parameters are tensors.
namespace anygpu::backend {
namespace {

using Source = std::optional<at::Generator>;

void sample_with_replacement(Tensor& out, const Tensor& weights, int64_t, Source generator) {
  const Tensor totals = weights.cumsum(-1, math_dtype(weights.scalar_type())).contiguous(),
               total = totals.select(-1, -1);
  assert_on_device(
      weights.ge(0).all().logical_and_(total.gt(0).logical_and_(total.isfinite()).all()),
      "invalid multinomial distribution: the probabilities must be finite, not negative, and not all zero");
  const auto pick = [](Arguments& arguments) {
    const math::RandomBits bits = draw(arguments);
    const Table& sums = arguments.next().table;
    const Value row = arguments.next(), last = arguments.next() - 1;
    // In (0, total], so that a class of weight zero is never the first to reach it.
    const Value goal = (1 - math::uniform(bits, sums.type())) * sums.load(row + last);
    return partition_point(u32(0), last, [&](Value i) { return sums.load(row + i) < goal; });
  };
  map_into(out, pick,
           random_operands(out, generator) +
               Operands{table(totals), row_start(totals, out.dim()), Operand::word(weights.size(-1))});
}

Tensor& random_permutation(int64_t count, Source generator, Tensor& out) {
  expect(count >= 0 && is_in(kSigned, out.scalar_type()));
  // The dtype must hold every number below the count.
  expect(count == 0 || at::arange(std::max<int64_t>(count - 2, 0), count)
                           .to(out.scalar_type())
                           .to(at::kLong)
                           .equal(at::arange(std::max<int64_t>(count - 2, 0), count)));
  out.resize_({count});
  const Tensor keys = empty({count}, out.options().dtype(at::kLong)).random_(std::move(generator));
  return out.copy_(sort_rows(keys).indices);
}

// `function` takes the random operands, and then `parameters`.
Tensor sample(const Tensor& model, ScalarType dtype, const Source& generator, Function function,
              const Operands& parameters) {
  expect(is_in(kFloat, model.scalar_type()));
  Tensor out = empty(model.sizes(), model.options().dtype(dtype));
  map_into(out, Function::lengthy(function), random_operands(out, generator) + parameters);
  return out;
}

template <Value (*sampler)(const math::RandomSource&, Value)>
Value with_one_parameter(Arguments& arguments) {
  const math::RandomSource source = draws(arguments);
  return sampler(source, arguments.next());
}

Tensor poisson(const Tensor& rates, Source generator) {
  assert_on_device(rates.ge(0).all(), "invalid Poisson rate, expected rate to be non-negative");
  return sample(rates, rates.scalar_type(), generator, with_one_parameter<math::sample_poisson>,
                {element(rates)});
}

Tensor binomial(const Tensor& count, const Tensor& chance, Source generator) {
  expect(count.dtype() == chance.dtype() && at::is_expandable_to(chance.sizes(), count.sizes()));
  const auto function = [](Arguments& arguments) {
    const math::RandomSource source = draws(arguments);
    const Value n = arguments.next();
    return math::sample_binomial(source, n, arguments.next());
  };
  return sample(count, count.scalar_type(), generator, function,
                {element(count), element(chance, count.dim())});
}

// Gamma samples over their sum, kept strictly between 0 and 1.
Tensor dirichlet(const Tensor& shapes, Source generator) {
  const ScalarType dtype = shapes.scalar_type();
  expect(dtype == at::kFloat || dtype == at::kDouble);
  const bool wide = dtype == at::kDouble;
  return sample(shapes, dtype, generator, with_one_parameter<math::sample_log_gamma>, {element(shapes)})
      .softmax(-1)
      .clamp_(wide ? DBL_MIN : FLT_MIN, 1 - (wide ? DBL_EPSILON : FLT_EPSILON) / 2);
}

Tensor rrelu(const Tensor& self, Tensor& noise, const Scalar& lower, const Scalar& upper, bool training,
             Source generator) {
  expect(is_in(kFloat, self.scalar_type()) && noise.sizes() == self.sizes());
  if (!training) return at::leaky_relu(self.contiguous(), (lower.toDouble() + upper.toDouble()) / 2);
  noise.uniform_(lower.toDouble(), upper.toDouble(), std::move(generator))
      .masked_fill_(self.le(0).logical_not_(), 1);
  return self.mul(noise).contiguous();
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using S = const Scalar&;
  implement("randperm.generator_out", random_permutation);
  implement_stub(at::native::multinomial_with_replacement_stub, sample_with_replacement);
  implement("multinomial", at::native::multinomial);
  implement("multinomial.out", at::native::multinomial_out);
  implement("poisson", poisson);
  implement("binomial", binomial);
  implement("_sample_dirichlet", dirichlet);
  implement("_standard_gamma", [](T shapes, Source generator) {
    return sample(shapes, shapes.scalar_type(), generator, with_one_parameter<math::sample_gamma>,
                  {element(shapes)});
  });
  implement("rrelu_with_noise", rrelu);
  implement_out("rrelu_with_noise.out", "rrelu_with_noise");
  implement("rrelu_with_noise_",
            [](Tensor& self, Tensor& noise, S lower, S upper, bool training, Source generator) -> Tensor& {
              return self.copy_(rrelu(self, noise, lower, upper, training, std::move(generator)));
            });
}

}  // namespace anygpu::backend
