#include "math/random.h"

namespace anygpu::math {
namespace {

struct Try {
  Value sample, accepted;
};

// Bad parameters accept nothing, and end with the last try.
Value until_accepted(Type type, const std::function<Try(Value n)>& attempt) {
  Variable sample(constant(type, 0)), done(constant(Type::Bool, 0)), n(u32(0));
  repeat([&] {
    break_unless(!done && n < 200);
    const Try result = attempt(n);
    sample = result.sample;
    done = result.accepted;
    n = n + 1;
  });
  return sample;
}

// How many waits fit into `span`.
Value count_waits(const RandomSource& source, Value span, const std::function<Value(Value)>& wait) {
  Variable n(u32(0)), spent(like(span, 0));
  repeat([&] {
    spent = spent + wait(log(open_uniform(source(n), span.type())));
    break_unless(less_equal(spent, span) && n < 1000);
    n = n + 1;
  });
  return convert(n, span.type());
}

Value log_poisson(Value k, Value rate) { return log_gamma_density(k + 1, rate) - log(rate); }

// Hormann's transformed rejection, whose hat has the same form for the Poisson and the binomial distribution.
struct Hat {
  Value a, b, centre, height, sure;
};

Value transformed_rejection(const RandomSource& source, const Hat& hat, Value largest,
                            const std::function<Value(Value)>& log_mass) {
  const Type type = largest.type();
  return until_accepted(type, [&](Value n) {
    const RandomBits bits = source(n);
    const Value u = open_uniform(bits, type) - 0.5, v = open_uniform(bits, type, 1), edge = 0.5 - abs(u);
    const Value k = floor((divide(2 * hat.a, edge) + hat.b) * u + hat.centre);
    const auto under = [&] {
      return log(divide(v * hat.height, divide(hat.a, edge * edge) + hat.b)) <= log_mass(k);
    };
    const Value possible = k >= 0 && k <= largest, squeezed = edge >= 0.07 && v <= hat.sure;
    return Try{k, choose(possible && !squeezed, under, [&] { return possible; })};
  });
}

}  // namespace

Value open_uniform(const RandomBits& bits, Type type, int draw) {
  const int digits = Format(type).fraction_bits;
  return uniform(bits, type, digits, draw) + std::ldexp(1.0, -digits - 1);
}

// Marsaglia and Tsang's method. A shape under 1 is raised by 1, and the sample scaled down.
Value sample_log_gamma(const RandomSource& source, Value shape) {
  const Type type = shape.type();
  const Value small = shape < 1, d = select(small, shape + 1, shape) - 1.0 / 3, c = rsqrt(9 * d);
  const Value log_cube = until_accepted(type, [&](Value n) {
    const Value x = standard_normals(source(2 * n + 1), type)[0], y = 3 * log1p(c * x);
    const Value limit = 0.5 * x * x + d * (y - expm1(y));
    return Try{y, c * x > -1 && log(open_uniform(source(2 * n + 2), type)) < limit};
  });
  return log(d) + log_cube + select(small, divide(log(open_uniform(source(u32(0)), type)), shape), 0);
}

Value sample_gamma(const RandomSource& source, Value shape) {
  return maximum(exp(sample_log_gamma(source, shape)), std::ldexp(1.0, 1 - Format(shape).bias));
}

Value sample_poisson(const RandomSource& source, Value rate) {
  const auto large = [&] {
    const Value b = 0.931 + 2.53 * sqrt(rate);
    const Hat hat = {0.02483 * b - 0.059, b, rate + 0.43, 1.1239 + divide(1.1328, b - 3.4),
                     0.9277 - divide(3.6224, b - 2)};
    return transformed_rejection(source, hat, infinity_like(rate),
                                 [&](Value k) { return log_poisson(k, rate); });
  };
  return choose(rate >= 10, large, [&] { return count_waits(source, rate, [](Value y) { return -y; }); });
}

Value sample_binomial(const RandomSource& source, Value count, Value chance) {
  const Value mirrored = chance > 0.5, p = select(mirrored, 1 - chance, chance), mean = count * p;
  const auto large = [&] {
    const Value deviation = sqrt(mean * (1 - p)), b = 1.15 + 2.53 * deviation;
    const Hat hat = {0.0248 * b + 0.01 * p - 0.0873, b, mean + 0.5, (2.83 + divide(5.1, b)) * deviation,
                     0.92 - divide(4.2, b)};
    // Two Poisson counts with a given sum.
    const auto weight = [&](Value k) { return log_poisson(k, mean) + log_poisson(count - k, count - mean); };
    const Value peak = weight(floor((count + 1) * p));
    return transformed_rejection(source, hat, count, [&](Value k) { return weight(k) - peak; });
  };
  const auto small = [&] {
    return count_waits(source, count, [&](Value y) { return ceil(divide(y, log1p(-p))); });
  };
  const Value k = select(p <= 0, 0, choose(mean >= 10, large, small));
  return select(count <= 0, 0, select(is_nan(chance), chance, select(mirrored, count - k, k)));
}

RandomBits philox(RandomBits counter, Value key_low, Value key_high) {
  const Value first = u32(0xD2511F53), second = u32(0xCD9E8D57);
  for (int round = 0; round < 10; ++round) {
    counter = {mul_high(second, counter[2]) ^ counter[1] ^ key_low, second * counter[2],
               mul_high(first, counter[0]) ^ counter[3] ^ key_high, first * counter[0]};
    key_low = key_low + 0x9E3779B9U;
    key_high = key_high + 0xBB67AE85U;
  }
  return counter;
}

Value philox_word(Value first, Value second, Value key) {
  const Value factor = u32(0xD256D193);
  for (int round = 0; round < 7; ++round) {
    std::tie(first, second) = std::pair(mul_high(factor, first) ^ second ^ key, factor * first);
    key = key + 0x9E3779B9U;
  }
  return first;
}

Value uniform(const RandomBits& bits, Type type, int digits, int draw) {
  const size_t word = draw == 0 ? 0 : 2;
  const Value whole = digits <= 32 ? bits[word] >> (32 - digits)
                                   : join(Type::U64, bits[word + 1], bits[word]) >> (64 - digits);
  return convert(whole, type) * std::ldexp(1.0, -digits);
}

Value uniform(const RandomBits& bits, Type type) {
  return uniform(bits, type, Format(type).fraction_bits + 1);
}

// Box and Muller's transform, from the uniform numbers that cuRAND makes of the same words.
Values standard_normals(const RandomBits& bits, Type type) {
  const auto in_unit_range = [&](size_t word) {
    if (type == Type::F32) return fma(convert(bits[word], type), 0x1p-32, 0x1p-33);
    return fma(convert(join(Type::U64, bits[word] ^ bits[word + 1] << 21, bits[word + 1] >> 11), type),
               0x1p-53, 0x1p-54);
  };
  const size_t words = type == Type::F32 ? 1 : 2;
  Values all;
  for (size_t first = 0; first < bits.size(); first += 2 * words) {
    const Value square = -2 * log_of_regular(in_unit_range(first)),
                radius = select(is_zero(square), 0, sqrt_moderate(square));
    const auto [sine, cosine] = sincos_of_small(2 * std::numbers::pi * in_unit_range(first + words));
    all.insert(all.end(), {radius * sine, radius * cosine});
  }
  return all;
}

}  // namespace anygpu::math
