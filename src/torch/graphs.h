#pragma once

#include "torch/runtime.h"

namespace anygpu::backend {

// During a capture: a copy of `host` on the device, which each replay first brings up to date. It is for
// memory that the GPU cannot read by itself.
at::Tensor captured_mirror(const at::Tensor& host, const at::TensorOptions& options);

}  // namespace anygpu::backend
