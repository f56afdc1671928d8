#include "torch/stubs.h"

#include <ATen/native/SparseTensorUtils.h>

namespace anygpu::backend {
namespace {

// A stub is a pointer for each kind of device, and the added device's is the last.
constexpr size_t kUsualSlot = sizeof(at::native::DispatchStubImpl) / sizeof(void*) - 1;

// Puts a kernel in the usual slot of one stub, and sees whether PyTorch calls it.
bool has_usual_layout() {
  const auto indices = at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), caffe2::TypeMeta::Make<int64_t>(),
      c10::Device(c10::DeviceType::PrivateUse1, 0));
  indices.unsafeGetTensorImpl()->set_sizes_contiguous({2, 1});
  const at::native::flatten_indices_fn probe = [](const at::Tensor&, at::IntArrayRef) {
    return at::Tensor();
  };
  void*& slot = reinterpret_cast<void**>(&at::native::flatten_indices_stub)[kUsualSlot];
  void* const before = std::exchange(slot, reinterpret_cast<void*>(probe));
  bool is_called = true;
  try {
    at::sparse::flatten_indices(indices, {1, 1});
  } catch (const c10::Error&) {
    is_called = false;
  }
  slot = before;
  return is_called;
}

}  // namespace

void*& our_kernel_in(void* stub) {
  static const size_t kSlot = has_usual_layout() ? kUsualSlot : kUsualSlot + 1;
  return static_cast<void**>(stub)[kSlot];
}

}  // namespace anygpu::backend
