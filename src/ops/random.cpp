#include "ops/random.h"

#include "ops/domain.h"
#include "ops/sorting.h"

namespace anygpu::ops {
namespace {

struct Draws {
  Draws(Domain& each, const RandomStream& stream, int64_t first = 0)
      : index(each.position(row_major_strides(each.shape), first)),
        seed(each.element(stream.seed)),
        offset(each.element(stream.offset)) {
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
  const auto exponential = [&] { return divide(-log(open_uniform(bits, type)), first); };
  switch (distribution) {
    case Distribution::Exponential: return exponential();
    case Distribution::Geometric: return ceil(exponential());
    case Distribution::Cauchy:
      return first + second * tan(std::numbers::pi * (open_uniform(bits, type) - 0.5));
    default: return uniform(bits, type) < first;
  }
}

// Every NVIDIA GPU has a thread for each of this many elements, which then takes only its first number.
constexpr int64_t kMostDrawnAsByCuda = 1 << 16;

// `outputs` get the first numbers of each block, from block `first_block` on.
void draw_normals(const std::vector<Array>& outputs, const RandomStream& stream, int64_t first_block,
                  bool exponentiates, double mean, double deviation) {
  const DType dtype = outputs[0].dtype == DType::F64 ? DType::F64 : DType::F32;
  Domain each(outputs[0]);
  const auto normals = [exponentiates, count = static_cast<uint8_t>(outputs.size()),
                        draw = Draws(each, stream, first_block), centre = each.number(mean, dtype),
                        width = each.number(deviation, dtype)] {
    Values all = standard_normals(draw(), centre.type());
    all.resize(count);
    for (Value& x : all) x = exponentiates ? exp(fma(x, width, centre)) : fma(x, width, centre);
    return all;
  };
  Views views;
  for (const Array& output : outputs) views.push_back(output.view());
  map(each.launcher, each.shape, views, each.with(normals));
}

// A larger array is cut into a part for each number of a block. The last part may be a little shorter.
void sample_normals(const Output& out, const RandomStream& stream, bool exponentiates, double mean,
                    double deviation) {
  const int64_t count = out.count(), parts = out.dtype == DType::F64 ? 2 : 4;
  if (count <= kMostDrawnAsByCuda) return draw_normals({out}, stream, 0, exponentiates, mean, deviation);
  const Array dense = out.is_contiguous() ? Array(out) : empty_like(out), flat = dense.reshape({count});
  const int64_t size = ceil_div(count, 8 * parts) * 8, last = count - (parts - 1) * size;
  for (const auto& [begin, end, taken] : {std::array<int64_t, 3>{0, last, parts}, {last, size, parts - 1}}) {
    std::vector<Array> outputs;
    for (int64_t part = 0; part < taken; ++part)
      outputs.push_back(flat.slice(0, part * size + begin, part * size + end));
    draw_normals(outputs, stream, begin, exponentiates, mean, deviation);
  }
  if (!out.is_contiguous()) copy(out, dense);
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
  if (distribution == Distribution::Normal || distribution == Distribution::LogNormal)
    return sample_normals(out, stream, distribution == Distribution::LogNormal, first, second);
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
