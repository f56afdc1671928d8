#pragma once

#include "kernels/layout.h"

namespace anygpu::kernels {

// A coordinate offset + sum(place[axis] * strides[axis]) that must lie in [0, size).
struct Bounds {
  Dims strides;
  int64_t offset = 0, size = 0;
};

// A factor is zero outside any of its bounds: that is a convolution's padding.
struct Factor {
  View view;
  SmallVector<Bounds, 3> bounds;
};

// Each batch has its own range of one axis, which ends at its element of `ends`, where the next batch's
// begins.
struct Ragged {
  size_t axis;
  View ends;  // contiguous words
};

// output = finish(sum over `depth` of left * right), with everything laid over one shape. The left factor
// does not move along `columns`, nor the right along `rows`. Axes in none of the sets are batches. `finish`
// is handed the sum. Matrix products and convolutions are all of this form.
struct Contraction {
  Dims shape;
  AxisSet rows = 0, columns = 0, depth = 0;
  Factor left, right;
  Expression finish;
  View output;
  std::optional<Ragged> ragged;
  // If given, these get the results of `finish`, and `output` only says in which order to work.
  std::optional<Views> results;
};

// Whether more work in its `finish` leaves the order of every sum as it is.
bool takes_epilogue(const Target& target, const Contraction& contraction);

void contract(Launcher& launcher, const Contraction& contraction);

}  // namespace anygpu::kernels
