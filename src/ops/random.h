#pragma once

#include "ops/array.h"

// An element's random bits depend on its stream and its row-major place, so not on strides or on the GPU.
namespace anygpu::ops {

// Philox's key and the upper half of its counter, as uint64. One stream is long enough for any array.
struct RandomStream {
  Array seed, offset;
  uint64_t skipped = 0;  // is added to an offset on the device
};

// Copies a (seed, offset) pair on the device into `stream`, and moves the offset on by `step`.
RandomStream take_stream(const Output& stream, const Output& generator, uint64_t step);

// The geometric distribution takes its rate, -log(1 - p).
enum class Distribution : uint8_t { Normal, LogNormal, Exponential, Geometric, Cauchy, Bernoulli };

void sample(const Output& out, const RandomStream& stream, Distribution distribution, double first,
            double second = 0);
// The bounds are constants of the output's dtype.
void sample_uniform(const Output& out, const RandomStream& stream, const Operand& from, const Operand& to);
// A range of 0 stands for 2^64.
void sample_integers(const Output& out, const RandomStream& stream, uint64_t range, int64_t base);

// With parameters for each element. Only the binomial distribution has a second, its chance.
enum class Sampler : uint8_t { Bernoulli, Poisson, Gamma, LogGamma, Binomial };

void sample(const Output& out, const RandomStream& stream, Sampler sampler, const Array& first,
            const Array& second = {});
// Draws classes, from the contiguous running sums of their weights.
void sample_classes(const Output& out, const RandomStream& stream, const Array& totals);

void dropout(const Output& out, const Output& mask, const RandomStream& stream, const Array& input,
             double keep);
void dropout_backward(const Output& out, const Array& grad, const Array& mask, double scale);

}  // namespace anygpu::ops
