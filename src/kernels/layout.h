#pragma once

#include "kernels/expression.h"

namespace anygpu::kernels {

using AxisList = SmallVector<int, 6>;
// Bit `i` stands for axis `i`.
using AxisSet = uint64_t;
constexpr AxisSet kAllAxes = ~AxisSet{0};
constexpr AxisSet only_axis(size_t axis) { return AxisSet{1} << axis; }
constexpr AxisSet axes_from(size_t first) { return kAllAxes << first; }
constexpr bool has_axis(AxisSet axes, size_t axis) { return (axes >> axis & 1) != 0; }

// The chosen axes of size other than 1, fastest first in the first stream that tells them apart.
AxisList order_axes(const Dims& shape, AxisSet chosen, const Streams& streams);

// At least one axis of an operation, fastest first, merged wherever every stream allows.
struct Layout {
  Layout(const Dims& shape, const AxisList& axes, const Streams& streams);

  size_t rank() const { return sizes.size(); }
  // Whether stream `i` steps by multiples of `width` along the axes from `first_axis` on.
  bool steps_by(size_t i, int64_t width, size_t first_axis = 0) const;

  Dims sizes;
  SmallVector<Dims, 6> strides;  // by stream
};

// Turns a flat index over some axes of a layout into each stream's offset.
class Indexer {
 public:
  // `skipped` axes are left to the caller.
  Indexer(Launch& launch, const Layout& layout, AxisSet skipped = 0);

  int64_t count() const { return count_; }
  bool empty() const { return rank_ == 0; }
  Values advance(Values offsets, Value index) const;

 private:
  size_t rank_ = 0;
  int64_t count_ = 1;
  SmallVector<Divisor, 6> sizes_;
  Param strides_;  // the first of rank * streams
};

// Each stream's offset at the operation's first element.
Values origins(const Streams& streams);

// Dense strides over `axes`, fastest first, and zero along the others.
Dims dense_strides(const Dims& shape, const AxisList& axes);

}  // namespace anygpu::kernels
