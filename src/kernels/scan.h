#pragma once

#include "kernels/expression.h"
#include "kernels/reducer.h"

namespace anygpu::kernels {

// Folds `inputs` along `axis`, and keeps every step: `finish` turns the reducer's results so far into the
// outputs. An output may be an input's own view.
struct Scan {
  Dims shape;
  int axis = 0;
  Operands inputs;
  Reducer reducer;
  Function finish;
  Views outputs;
  bool in_order = false;  // one element after another, for arithmetic that is not associative
};

void scan(Launcher& launcher, const Scan& scan);

}  // namespace anygpu::kernels
