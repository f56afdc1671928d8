#pragma once

#include "ops/domain.h"

// Folds along axes. A result has the axes that are left, or ones in place of the others.
namespace anygpu::ops {

using Fold = Reducer::Kind;

// Each element is cast to `as` first. Only MinMax has a second result.
void fold(const Output& out, const Array& input, AxisSet axes, Fold kind, DType as,
          const Output& second = {});
void nansum(const Output& out, const Array& input, AxisSet axes);
void mean(const Output& out, const Array& input, AxisSet axes);
// The sum of the products of two arrays of one shape.
void dot(const Output& out, const Array& first, const Array& second, AxisSet axes);
// Along `axis`, or else in row-major order. `values` need not exist.
void arg_extreme(const Output& values, const Output& indices, const Array& input, std::optional<int64_t> axis,
                 Fold kind);
// The exclusive or of the elements' bits, as float64 or int64.
void hash(const Output& out, const Array& input, AxisSet axes);
// A finish that divides a sum of `dtype`.
Expression divided_by(double count, DType dtype);

void cumulate(const Output& out, const Array& input, int64_t axis, Fold kind);
void running_extreme(const Output& values, const Output& indices, const Array& input, int64_t axis,
                     Fold kind);

// The vector norm of `input`, or of `input - origin`, over `shape`, to which both are broadcast.
void norm(const Output& out, const Dims& shape, const Array& input, double order, AxisSet axes,
          const Array& origin = {});
// Scales down the slices whose norm over `axes` is above the limit.
void renorm(const Output& out, const Array& input, double order, AxisSet axes, const Operand& limit);
// The sum of the squared deviations over `freedom`, or its root.
void variance(const Output& out, const Output& mean, const Array& input, AxisSet axes, double freedom,
              bool root);

struct Moments {
  Value mean, squares;  // the sum of the squared deviations from that mean
};

// A second pass sums the deviations from `centre`, the first pass's mean, into `drift`, and their squares.
// The drift undoes the first pass's rounding, so equal values get their own value as the mean, and no spread.
// `share` is one over the count.
Moments corrected_moments(Value centre, Value squares, Value drift, Value share);

// Reductions over ranges that lie between edges.

enum class Pooling : uint8_t { Sum, Mean, Max, Min, Product };

// `edges` has the axes of `data` up to `axis`. `initial` is a constant of the data's dtype.
struct Segments {
  Pooling pooling;
  Array data, edges;
  int64_t axis;
  std::optional<Operand> initial;
};

void reduce_segments(const Output& out, const Segments& segments);
// `grad` and `result` are contiguous.
void reduce_segments_backward(const Output& out, const Array& grad, const Array& result,
                              const Segments& segments);

// Bags of the rows of `weight`. The indices and their `factors`, which may be absent, are contiguous.
struct Bags {
  Pooling pooling;  // Sum, Mean or Max
  Array weight, indices, factors, edges;
  int64_t padding;
};

// `sizes` gets each bag's number of members, and for the maximum, `winners` the member that was largest.
void embedding_bag(const Output& out, const Output& sizes, const Output& winners, const Bags& bags);

}  // namespace anygpu::ops
