#pragma once

#include "kernels/expression.h"
#include "kernels/reducer.h"

namespace anygpu::kernels {

// The running sum or product of `input` along `axis`. The output may be the input's own view.
void scan(Launcher& launcher, const Dims& shape, int axis, const Operand& input, const Reducer& reducer,
          const View& output);

}  // namespace anygpu::kernels
