#pragma once

#include "math/distributions.h"
#include "torch/operands.h"

namespace anygpu::backend {

// The first operands of a random function, which `draws` takes back. An element's bits depend on the
// generator's state and on its place in row-major order, so not on strides or on the GPU.
Operands random_operands(const at::TensorBase& tensor, const std::optional<at::Generator>& generator);
math::RandomSource draws(Arguments& arguments);
inline math::RandomBits draw(Arguments& arguments) { return draws(arguments)(u32(0)); }

}  // namespace anygpu::backend
