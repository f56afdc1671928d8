#pragma once

#include "kernels/layout.h"
#include "kernels/reducer.h"

// The skeletons over any shape. Products and attention have headers of their own.
namespace anygpu::kernels {

// Evaluates `expression` at every place of `shape`, and casts its results into `outputs`.
// An output may be the same view as an input.
void map(Launcher& launcher, const Dims& shape, const Views& outputs, const Expression& expression);

// Calls the function in every thread of a group for each place. They work together through shared memory.
void map_groups(Launcher& launcher, const Dims& shape, const Expression& expression);

// Folds `element` over `axes` of `shape`. `finish` is handed the reducer's results, and its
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

struct RowStage {
  Function element;
  Reducer reducer;
  // Makes the stage's results from the reducer's, which it is handed. It sees no walked operand.
  Function finish;
  size_t results;
};

// Keeps result number `result` of each row, in a view with stride 0 along the row.
struct RowStatistic {
  size_t result = 0;
  View output;
};

// Reductions over each row, one after another, and then a map that uses their results: softmax,
// normalisation. The results of the stages fill the placeholders among the operands, in order.
struct RowProgram {
  Dims shape;
  AxisSet axes = 0;
  Operands operands;
  SmallVector<RowStage, 2> stages;
  Function element;
  Views outputs;
  SmallVector<RowStatistic, 2> statistics;
  uint32_t unread = 0;  // a bit for each result that `element` ignores, and so need not be bound for it
  const Operands* model = nullptr;  // as for a Reduction
};

// Whether it takes one launch, in the model's order if it has one.
bool is_one_launch(const Target& target, const RowProgram& program);
void run_rows(Launcher& launcher, const RowProgram& program);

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
