#pragma once

#include "math/philox.h"
#include "torch/operands.h"

namespace anygpu::backend {

// The first operands of a random function, which `draw` takes back. An element's bits depend on the
// generator's state and on its place in row-major order, so not on strides or on the GPU.
Operands random_operands(const at::TensorBase& tensor, const std::optional<at::Generator>& generator);
math::RandomBits draw(Arguments& arguments);

}  // namespace anygpu::backend
