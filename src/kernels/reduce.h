#pragma once

#include "kernels/layout.h"
#include "kernels/reducer.h"

namespace anygpu::kernels {

// Folds `element` over `axes` of `shape`. `finish` gets the reducer's results after its own operands, and its
// results are cast into `outputs`. The outputs and finish's operands have stride 0 along `axes`.
// The order of the fold depends on the shape and the layout alone.
struct Reduction {
  Dims shape;
  AxisSet axes = 0;
  Expression element;
  Reducer reducer;
  Expression finish;
  Views outputs;
  // If given, the order is the one that these operands would have had. Fusion then changes no bit of a sum.
  const Operands* model = nullptr;
};

// Whether the element's own operands can be walked in the model's order.
bool follows_model(const Target& target, const Reduction& reduction);

void reduce(Launcher& launcher, const Reduction& reduction);

// The shape with every one of `axes` made 1.
Dims without_axes(Dims shape, AxisSet axes);

}  // namespace anygpu::kernels
