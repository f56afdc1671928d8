#include "ops/random.h"

#include "ops/domain.h"
#include "ops/sorting.h"

namespace anygpu::ops {
namespace {

struct Draws {
  Draws(Domain& each, const RandomStream& stream)
      : index(each.flat_position()), seed(each.element(stream.seed)), offset(each.element(stream.offset)) {
    if (!stream.offset.constant) skipped = each.number(stream.skipped, DType::U64);
  }

  // The bits of the current element's try number `n`.
  RandomBits operator()(Value n = u32(0)) const {
    const Value stream = skipped.exists() ? offset + skipped : Value(offset);
    return philox({low(stream), high(stream), index, n}, low(seed), high(seed));
  }

  Input index, seed, offset, skipped;
};

Value drawn_from(Distribution distribution, const RandomBits& bits, Value first, Value second) {
  const Type type = first.type();
  const auto normal = [&] { return standard_normal(bits, type) * second + first; };
  const auto exponential = [&] { return divide(-log(open_uniform(bits, type)), first); };
  switch (distribution) {
    case Distribution::Normal: return normal();
    case Distribution::LogNormal: return exp(normal());
    case Distribution::Exponential: return exponential();
    case Distribution::Geometric: return ceil(exponential());
    case Distribution::Cauchy:
      return first + second * tan(std::numbers::pi * (open_uniform(bits, type) - 0.5));
    default: return uniform(bits, type) < first;
  }
}

}  // namespace

RandomStream take_stream(const Output& stream, const Output& generator, uint64_t step) {
  Domain once(stream.launcher(), {});
  const Input seed = once.element(generator.select(0, 0)), offset = once.element(generator.select(0, 1)),
              increment = once.number(step, DType::U64);
  once.map({stream.select(0, 0), stream.select(0, 1), generator.select(0, 1)},
           [=] { return Values{seed, offset, offset + increment}; });
  return {stream.select(0, 0), stream.select(0, 1)};
}

void sample(const Output& out, const RandomStream& stream, Distribution distribution, double first,
            double second) {
  const DType dtype = out.dtype == DType::F64 ? DType::F64 : DType::F32;
  Domain each(out);
  each.map({out}, [=, draw = Draws(each, stream), a = each.number(first, dtype),
                   b = each.number(second, dtype)] { return drawn_from(distribution, draw(), a, b); });
}

void sample_uniform(const Output& out, const RandomStream& stream, const Operand& from, const Operand& to) {
  Domain each(out);
  each.map({out},
           [draw = Draws(each, stream), lowest = each.add(from), highest = each.add(to), stored = out.dtype] {
             const Value x = round_to(stored, uniform(draw(), lowest.type()) * (highest - lowest) + lowest);
             return select(x == highest, lowest, x);  // rounding can reach the open end
           });
}

void sample_integers(const Output& out, const RandomStream& stream, uint64_t range, int64_t base) {
  Domain each(out);
  each.map({out}, [draw = Draws(each, stream), size = each.number(range, DType::U64),
                   first = each.number(base, DType::I64)] {
    const RandomBits bits = draw();
    const Value whole = join(Type::U64, bits[0], bits[1]);
    return bitcast(select(size == 0, whole, whole % max(size, 1)), Type::I64) + first;
  });
}

void sample(const Output& out, const RandomStream& stream, Sampler sampler, const Array& first,
            const Array& second) {
  Domain each(out);
  const Draws draw(each, stream);
  const Input x = each.element(first), chance = second.exists() ? each.element(second) : Input();
  if (sampler == Sampler::Bernoulli) {
    return each.map({out}, [=, check = each.check("bernoulli: expected every probability to be in [0, 1]")] {
      check.fail_if(!(less_equal(0, x) && less_equal(x, 1)));
      return uniform(draw(), x.type()) < x;
    });
  }
  each.map({out}, Function::lengthy([=] {
             switch (sampler) {
               case Sampler::Poisson: return sample_poisson(draw, x);
               case Sampler::Gamma: return sample_gamma(draw, x);
               case Sampler::LogGamma: return sample_log_gamma(draw, x);
               default: return sample_binomial(draw, x, chance);
             }
           }));
}

void sample_classes(const Output& out, const RandomStream& stream, const Array& totals) {
  Domain each(out);
  each.map({out}, [draw = Draws(each, stream), sums = each.table(totals), row = each.row_start(totals),
                   last = each.word(totals.size(-1) - 1)] {
    // In (0, total], so that a class of weight zero is never the first to reach it, unless it underflows.
    const Value goal = (1 - uniform(draw(), sums.type())) * sums.load(row + last);
    return partition_point(u32(0), last, [&](Value i) {
      const Value sum = sums.load(row + i);
      return sum < goal || is_zero(sum);
    });
  });
}

void dropout(const Output& out, const Output& mask, const RandomStream& stream, const Array& input,
             double keep) {
  Domain each(out);
  each.map({out, mask},
           [draw = Draws(each, stream), x = each.element(input), chance = each.number(keep, DType::F32),
            scale = each.number(keep == 0 ? 0 : 1 / keep, input.dtype)] {
             const Value kept = uniform(draw(), Type::F32) < chance;
             return Values{x * convert(kept, x.type()) * scale, kept};
           });
}

void dropout_backward(const Output& out, const Array& grad, const Array& mask, double scale) {
  Domain each(out);
  const Input upstream = each.element(grad), kept = each.element(mask, grad.dtype),
              factor = each.number(scale, grad.dtype);
  each.map({out}, [=] { return upstream * kept * factor; });
}

}  // namespace anygpu::ops
