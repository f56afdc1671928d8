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

// output = finish(sum over `depth` of left * right), with everything laid over one shape. The left factor
// does not move along `columns`, nor the right along `rows`. Axes in none of the sets are batches. `finish`
// is handed the sum. Matrix products and convolutions are all of this form.
struct Contraction {
  Dims shape;
  AxisSet rows = 0, columns = 0, depth = 0;
  Factor left, right;
  Expression finish;
  View output;
};

void contract(Launcher& launcher, Contraction contraction);

}  // namespace anygpu::kernels
