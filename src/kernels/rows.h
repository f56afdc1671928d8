#pragma once

#include "kernels/reduce.h"

namespace anygpu::kernels {

// Reductions over each row, one after another, and then a map that uses their results: softmax,
// normalisation. Every function gets the operands, then the results of the stages before it.
struct RowProgram {
  struct Stage {
    Function element;
    Reducer reducer;
    // Makes the stage's results from the reducer's, which it gets last. It sees no walked operand.
    Function finish;
  };
  // Keeps result number `result` of each row, in a view with stride 0 along the row.
  struct Statistic {
    size_t result = 0;
    View output;
  };

  Dims shape;
  AxisSet axes = 0;
  Operands operands;
  SmallVector<Stage, 2> stages;
  Function element;
  Views outputs;
  SmallVector<Statistic, 2> statistics;
};

void run_rows(Launcher& launcher, const RowProgram& program);

}  // namespace anygpu::kernels
