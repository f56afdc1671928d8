#pragma once

#include <ATen/native/DispatchStub.h>

#include "torch/aten.h"

namespace at::native {
// PyTorch exports this stub, but does not ship its header.
using flatten_indices_fn = Tensor (*)(const Tensor&, IntArrayRef);
DECLARE_DISPATCH(flatten_indices_fn, flatten_indices_stub)
}  // namespace at::native

namespace anygpu::backend {

// Where the running PyTorch looks for an added device's kernel in a stub. Its headers cannot tell: XPU builds
// have one more pointer before it, under a macro that only their own sources define.
void*& our_kernel_in(void* stub);

// Gives one of ATen's dispatch stubs its kernel, so that ATen's own function around it can be registered.
template <class Stub>
void implement_stub(Stub& stub, typename Stub::FnPtr kernel) {
  our_kernel_in(&stub) = reinterpret_cast<void*>(kernel);
}

}  // namespace anygpu::backend
