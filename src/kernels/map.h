#pragma once

#include "kernels/expression.h"

namespace anygpu::kernels {

// Evaluates `expression` at every place of `shape`, and casts its results into `outputs`.
// An output may be the same view as an input.
void map(Launcher& launcher, const Dims& shape, const Views& outputs, const Expression& expression);

}  // namespace anygpu::kernels
