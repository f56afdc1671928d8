#pragma once

#include "torch/runtime.h"

namespace anygpu::backend {

// A capture has taken these bytes of `host` as constants. A replay is refused once they have changed.
void captured_as_constant(const at::Tensor& host, c10::DeviceIndex device);

}  // namespace anygpu::backend
