#include "torch/ops/random.h"

#include <ATen/Dispatch.h>
#include <ATen/native/UnaryOps.h>
#include <ATen/ops/bernoulli_native.h>
#include <ATen/ops/cauchy_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/exponential_native.h>
#include <ATen/ops/geometric_native.h>
#include <ATen/ops/log_normal_native.h>
#include <ATen/ops/normal_native.h>
#include <ATen/ops/random_native.h>
#include <ATen/ops/uniform_native.h>

#include <numbers>

#include "kernels/map.h"
#include "math/arithmetic.h"
#include "math/distributions.h"
#include "math/exponential.h"
#include "math/trigonometric.h"
#include "torch/registry.h"

namespace anygpu::backend {

Operands random_operands(const at::TensorBase& tensor, const std::optional<at::Generator>& generator) {
  const c10::DeviceIndex device = tensor.device().index();
  if (queue::Queue& queue = queue_of(tensor); queue.is_recording()) {
    return Operands{flat_position(tensor.sizes())} +
           next_recorded_stream(queue, generator_or_default(generator, device), tensor.dim());
  }
  const auto [seed, offset] = next_stream(generator, device);
  return {flat_position(tensor.sizes()), Operand::constant(DType::U64, &seed),
          Operand::constant(DType::U64, &offset)};
}

math::RandomSource draws(Arguments& arguments) {
  const Value index = arguments.next(), seed = arguments.next(), offset = arguments.next();
  return [=](Value n) { return math::philox({low(offset), high(offset), index, n}, low(seed), high(seed)); };
}

namespace {

using Iter = at::TensorIteratorBase;
using Source = std::optional<at::Generator>;

void fill_random(const at::TensorBase& self, Types types, const Source& generator, Function function,
                 const Operands& parameters) {
  expect(is_in(types, self.scalar_type()));
  at::assert_no_internal_overlap(self);
  map_into(self, function, random_operands(self, generator) + parameters);
}

// A distribution with two real parameters.
template <Value (*sample)(const math::RandomBits&, Value, Value)>
void fill_real(const at::TensorBase& self, double first, double second, const Source& generator,
               Types types = kFloat) {
  const ScalarType dtype = self.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const auto function = [](Arguments& arguments) {
    const math::RandomBits bits = draw(arguments);
    const Value a = arguments.next();
    return sample(bits, a, arguments.next());
  };
  fill_random(self, types, generator, function, {scalar(first, dtype), scalar(second, dtype)});
}

Value normal(const math::RandomBits& bits, Value mean, Value deviation) {
  return math::standard_normal(bits, mean.type()) * deviation + mean;
}
Value log_normal(const math::RandomBits& bits, Value mean, Value deviation) {
  return math::exp(normal(bits, mean, deviation));
}
Value exponential(const math::RandomBits& bits, Value rate, Value) {
  return math::divide(-math::log(math::open_uniform(bits, rate.type())), rate);
}
Value geometric(const math::RandomBits& bits, Value rate, Value unused) {
  return math::ceil(exponential(bits, rate, unused));
}
Value cauchy(const math::RandomBits& bits, Value median, Value sigma) {
  return median + sigma * math::tan(std::numbers::pi * (math::open_uniform(bits, median.type()) - 0.5));
}
Value bernoulli(const math::RandomBits& bits, Value p, Value) { return math::uniform(bits, p.type()) < p; }

void uniform(Iter& iter, double from, double to, Source generator) {
  const auto function = [](Arguments& arguments) {
    const math::RandomBits bits = draw(arguments);
    const Value lowest = arguments.next(), highest = arguments.next();
    const Value x = round_to(static_cast<DType>(arguments.next().option),
                             math::uniform(bits, lowest.type()) * (highest - lowest) + lowest);
    return select(x == highest, lowest, x);  // rounding can reach the open end
  };
  fill_random(iter.output_base(), kFloat, generator, function,
              {scalar(from, iter.dtype()), scalar(to, iter.dtype()), dtype_option(iter.dtype())});
}

// A range of 0 stands for 2^64.
void integers(Iter& iter, uint64_t range, int64_t base, Source generator) {
  const auto function = [](Arguments& arguments) {
    const math::RandomBits bits = draw(arguments);
    const Value whole = join(Type::U64, bits[0], bits[1]), size = arguments.next();
    return bitcast(select(size == 0, whole, whole % max(size, 1)), Type::I64) + arguments.next();
  };
  fill_random(iter.output_base(), kReal, generator, function,
              {Operand::constant(DType::U64, &range), scalar(base, at::kLong)});
}

// From zero to the largest integer below which the dtype has no gaps.
void natural_integers(Iter& iter, Source generator) {
  expect(is_in(kReal, iter.dtype()));
  const uint64_t range =
      AT_DISPATCH_ALL_TYPES_AND3(at::kBool, at::kHalf, at::kBFloat16, iter.dtype(), "random_", [] {
        using Limits = std::numeric_limits<scalar_t>;
        return (uint64_t{1} << Limits::digits) + (Limits::is_integer ? 0 : 1);
      });
  integers(iter, range, 0, std::move(generator));
}

void bernoulli_by_tensor(const at::TensorBase& self, const at::TensorBase& p, Source generator) {
  expect(p.is_floating_point() && at::is_expandable_to(p.sizes(), self.sizes()));
  const auto function = [](Arguments& arguments) {
    const math::RandomBits bits = draw(arguments);
    const Value chance = arguments.next();
    arguments.next().fail_if(!(math::less_equal(0, chance) && math::less_equal(chance, 1)));
    return bernoulli(bits, chance, chance);
  };
  const Tensor chances = Tensor(p).to(self.device());
  fill_random(self, kReal, generator, function,
              {element(chances, self.dim()),
               queue_of(self).fault("bernoulli: expected every probability to be in [0, 1]", false)});
}

std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  expect(is_in(kFloat, input.scalar_type()) && p >= 0 && p <= 1);
  const double keep = train.value_or(true) ? 1 - p : 1;
  const Tensor out = at::empty_like(input), mask = at::empty_like(input, at::kBool);
  const Operands operands =
      random_operands(input, {}) + Operands{element(input), scalar(keep, at::kFloat),
                                            math_scalar(keep == 0 ? 0 : 1 / keep, input.scalar_type())};
  const auto function = [](Arguments& arguments) {
    const math::RandomBits bits = draw(arguments);
    const Value x = arguments.next(), chance = arguments.next(), kept = bernoulli(bits, chance, chance);
    return Values{x * convert(kept, x.type()) * arguments.next(), kept};
  };
  map(queue_of(input), to_dims(input.sizes()), {output_of(out), output_of(mask)}, {function, operands});
  return {out, mask};
}

Tensor dropout_backward(const Tensor& grad, const Tensor& mask, double scale) {
  if (!is_in(kFloat, grad.scalar_type()) || grad.sizes() != mask.sizes()) return grad.mul(mask).mul(scale);
  Tensor out = at::empty_like(grad);
  map_into(
      out, [](Value upstream, Value kept, Value factor) { return upstream * kept * factor; },
      {element(grad), element(mask, mask.dim(), grad.scalar_type()), math_scalar(scale, grad.scalar_type())});
  return out;
}

}  // namespace

ANYGPU_OPERATORS {
  namespace native = at::native;
  using Base = const at::TensorBase&;
  implement_stub(native::uniform_stub, uniform);
  implement_stub(native::normal_stub, [](Base self, double mean, double deviation, Source source) {
    fill_real<normal>(self, mean, deviation, source);
  });
  implement_stub(native::log_normal_stub, [](Iter& iter, double mean, double deviation, Source source) {
    fill_real<log_normal>(iter.output_base(), mean, deviation, source);
  });
  implement_stub(native::cauchy_stub, [](Iter& iter, double median, double sigma, Source source) {
    fill_real<cauchy>(iter.output_base(), median, sigma, source);
  });
  implement_stub(native::exponential_stub, [](Iter& iter, double rate, Source source) {
    fill_real<exponential>(iter.output_base(), rate, 0, source);
  });
  implement_stub(native::geometric_stub, [](Iter& iter, double p, Source source) {
    fill_real<geometric>(iter.output_base(), -std::log1p(-p), 0, source, kSigned);
  });
  implement_stub(native::bernoulli_scalar_stub,
                 [](Base self, double p, Source source) { fill_real<bernoulli>(self, p, 0, source, kReal); });
  implement_stub(native::bernoulli_tensor_stub, bernoulli_by_tensor);
  implement_stub(native::random_from_to_stub, integers);
  implement_stub(native::random_full_64_bits_range_stub,
                 [](Iter& iter, Source source) { integers(iter, 0, 0, std::move(source)); });
  implement_stub(native::random_stub, natural_integers);

  using T = const Tensor&;
  implement("uniform_", at::native::uniform_);
  implement("normal_", at::native::normal_);
  implement("log_normal_", at::native::log_normal_);
  implement("cauchy_", at::native::cauchy_);
  implement("exponential_", at::native::exponential_);
  implement("geometric_", at::native::geometric_);
  implement("bernoulli_.float", static_cast<Tensor& (*)(Tensor&, double, Source)>(at::native::bernoulli_));
  implement("bernoulli_.Tensor", static_cast<Tensor& (*)(Tensor&, T, Source)>(at::native::bernoulli_));
  implement("bernoulli.out", at::native::bernoulli_out);
  implement("random_", static_cast<Tensor& (*)(Tensor&, Source)>(at::native::random_));
  implement("random_.to", static_cast<Tensor& (*)(Tensor&, int64_t, Source)>(at::native::random_));
  implement("random_.from",
            static_cast<Tensor& (*)(Tensor&, int64_t, std::optional<int64_t>, Source)>(at::native::random_));
  implement("normal.Tensor_float", [](T mean, double deviation, Source source) {
    return native::normal(mean, deviation, std::move(source));
  });
  implement("normal.float_Tensor", [](double mean, T deviation, Source source) {
    return native::normal(mean, deviation, std::move(source));
  });
  implement("normal.Tensor_Tensor", [](T mean, T deviation, Source source) {
    return native::normal(mean, deviation, std::move(source));
  });
  for (const std::string name : {"normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor"})
    implement_out(name + "_out", name);
  implement("native_dropout", dropout);
  implement("native_dropout_backward", dropout_backward);
}

}  // namespace anygpu::backend
