#pragma once

#include "kernels/layout.h"

namespace anygpu::queue {

using kernels::Dims;

// How an operation's axes lie in a finer shape.
struct Refinement {
  struct Part {
    int axis;
    int64_t step;
  };

  // The next finer axis takes `step` places of `axis` at a time. With axis -1 the operation does not have it.
  void add(int axis, int64_t step) { parts.push_back({axis, step}); }

  bool is_identity() const;
  Dims strides(const Dims& coarse) const;
  kernels::AxisSet axes(kernels::AxisSet coarse) const;

  SmallVector<Part, 6> parts;
};

// One shape for two operations, in which the reader is at the element that the writer is at.
struct Alignment {
  Dims shape;
  Refinement writer, reader;
  bool repeats = false;  // the reader broadcasts, and so is at some element more than once
};

// Nothing unless the two views, given by their strides from one offset, cover exactly the same elements. The
// shape keeps the order of the reader's axes, and has none of size 1.
std::optional<Alignment> align(const Dims& writer_shape, const Dims& written, const Dims& reader_shape,
                               const Dims& read);

// The axes along which the view moves, fastest first.
kernels::AxisList moving_axes(const Dims& shape, const Dims& strides);

}  // namespace anygpu::queue
