#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>

#include "torch/registry.h"

// Allocation, views and resizing: everything that changes no element.
namespace anygpu::backend::storage {
namespace {

at::TensorOptions options(std::optional<ScalarType> dtype, std::optional<at::Layout> layout,
                          std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return at::TensorOptions().dtype(dtype).layout(layout).device(device.value_or(kDeviceType));
}

// Under torch.use_deterministic_algorithms, new memory holds NaN or the largest integer.
bool fills_new_memory() {
  return at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory();
}

Tensor filled_if_asked(Tensor tensor) {
  if (fills_new_memory()) native::fill_empty_deterministic_(tensor);
  return tensor;
}

void fit_storage(T tensor) {
  if (tensor.numel() == 0) return;
  const size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                        tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
}

const Tensor& resize(T self, IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() != sizes) {
    // The storage grows first, so that a failure leaves the tensor as it was.
    at::detail::check_size_nonnegative(sizes);
    const size_t bytes =
        at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset());
    if (c10::multiply_integers(sizes) > 0 && bytes > self.storage().nbytes())
      resize_storage(self.storage(), bytes);
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  fit_storage(self);
  if (fills_new_memory()) native::fill_resize_deterministic_(self, old_bytes);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  strides.data() == nullptr ? impl.set_sizes_contiguous(sizes) : impl.set_sizes_and_strides(sizes, strides);
  fit_storage(self);
  return self;
}

// Module.to keeps a Parameter, and so the weights tied to it, only if its data can be swapped.
bool can_swap_data(T self, T from) {
  const auto is_plain = [](T tensor) {
    return (tensor.is_cpu() || tensor.is_privateuseone()) && tensor.layout() == at::kStrided &&
           !tensor.is_quantized() && !tensor.is_nested() && !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return self.key_set() == from.key_set() || (is_plain(self) && is_plain(from));
}

// As on other devices, a tensor's subclass is not asked.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

ANYGPU_OPERATORS {
  using std::optional;
  implement("empty.memory_format", [](IntArrayRef sizes, optional<ScalarType> dtype,
                                      optional<at::Layout> layout, optional<at::Device> device,
                                      optional<bool> pinned, optional<at::MemoryFormat> format) {
    return filled_if_asked(empty(sizes, options(dtype, layout, device, pinned).memory_format(format)));
  });
  implement("empty_strided",
            [](IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype,
               optional<at::Layout> layout, optional<at::Device> device, optional<bool> pinned) {
              return filled_if_asked(empty_strided(sizes, strides, options(dtype, layout, device, pinned)));
            });
  implement("resize_", resize);
  implement("set_.source_Storage_storage_offset", set_storage);
  implement("set_.source_Storage", overload<Tensor&, c10::Storage>(native::set_));
  implement("set_.source_Tensor", native::set_tensor_);
  implement("set_", [](Tensor& self) -> Tensor& {
    return set_storage(self, empty({0}, self.options()).storage(), 0, {0}, {});
  });
  implement("is_set_to", native::is_set_to);
  implement("record_stream", [](Tensor&, c10::Stream) {});  // all streams share one queue

  implement("as_strided", native::as_strided_tensorimpl);
  implement("view", overload<T, IntArrayRef>(native::view));
  implement("_reshape_alias", native::_reshape_alias);
  implement("unfold", native::unfold);
  implement("view_as_real", native::view_as_real);
  implement("view_as_complex", native::view_as_complex);

  implement("_has_compatible_shallow_copy_type", can_swap_data);
}

}  // namespace
}  // namespace anygpu::backend::storage
