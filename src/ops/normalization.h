#pragma once

#include "ops/array.h"

// Softmax, and layer, group and batch norm. All arrays of a call are broadcast to the input's shape.
namespace anygpu::ops {

// The safe flavour gives zeros for a row that is all -inf.
enum class Softmax : uint8_t { Plain, Log, Safe };

void softmax(const Output& out, const Array& input, AxisSet axes, Softmax flavour);
void softmax_backward(const Output& out, const Array& grad, const Array& result, AxisSet axes,
                      Softmax flavour);

// Either may be absent.
struct Affine {
  Array weight, bias;
};

// Of each row. The biased variance may be absent.
struct Statistics {
  Output mean, inverse_deviation, variance;
};

void normalize(const Output& out, const Statistics& statistics, const Array& input, AxisSet axes,
               const Affine& affine, double epsilon);
// With statistics that are known.
void normalize(const Output& out, const Array& input, const Array& mean, const Array& inverse_deviation,
               const Affine& affine);
// Moves a running statistic towards `now` times `factor`.
void blend(const Output& running, const Array& now, double factor, double momentum);

struct Normalized {
  Array grad, input, mean, inverse_deviation, weight;
};

// For statistics that were taken over `axes`.
void input_gradient(const Output& out, const Normalized& saved, AxisSet axes);
// For a weight and a bias that are shared along `axes`.
void parameter_gradients(const Output& of_weight, const Output& of_bias, const Normalized& saved,
                         AxisSet axes);
// Where both hold for the same axes, those gradients are the very sums that the input's needs. Without them,
// the statistics count as constants.
void input_gradient(const Output& out, const Normalized& saved, const Affine& gradients);

}  // namespace anygpu::ops
