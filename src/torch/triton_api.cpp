#include "torch/operands.h"
#include "triton/kernel.h"

// What the Triton backend in Python needs.
namespace anygpu::backend {
namespace {

// Python tells a tile that does not fit by its ValueError, so that autotuning can skip it.
template <class Action>
decltype(auto) with_triton_errors(const Action& action) {
  try {
    return with_torch_errors(action);
  } catch (const triton::TooLarge& error) {
    TORCH_CHECK_VALUE(false, error.what());
  } catch (const lang::Unsupported& error) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, error.what());
  }
}

triton::Pointer pointer_to(const Tensor& tensor, bool writes) {
  TORCH_CHECK(tensor.device().type() == kDeviceType, "A Triton kernel on anygpu was given a tensor on ",
              tensor.device());
  const c10::Storage& storage = tensor.storage();
  const Place place = locate(writes ? storage.mutable_data() : storage.data(), tensor.device().index());
  const auto begin = static_cast<int64_t>(place.offset);
  TORCH_CHECK(begin % tensor.element_size() == 0, "A Triton kernel was given a misaligned tensor");
  return {&place.block, begin, begin + static_cast<int64_t>(storage.nbytes()),
          begin + tensor.storage_offset() * tensor.element_size()};
}

// One list for all integers, since each argument costs Python a conversion: the kernel, its warps, the grid
// and then its own.
void launch_triton(IntArrayRef integers, at::TensorList tensors, at::ArrayRef<double> floats) {
  constexpr size_t kLeading = 5;
  TORCH_CHECK(integers.size() >= kLeading, "a Triton launch needs a kernel, its warps and a grid");
  with_triton_errors([&] {
    const triton::Kernel& kernel = triton::loaded(integers[0]);
    SmallVector<triton::Pointer, 16> pointers;
    for (const Tensor& tensor : tensors)
      pointers.push_back(pointer_to(tensor, triton::writes_through(kernel, pointers.size())));
    triton::launch(tensors.empty() ? vulkan::open(current_device()) : queue_of(tensors[0]), kernel,
                   {.grid = {integers[2], integers[3], integers[4]},
                    .warps = integers[1],
                    .pointers = {pointers.data(), pointers.size()},
                    .integers = {integers.data() + kLeading, integers.size() - kLeading},
                    .floats = {floats.data(), floats.size()}});
  });
}

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  library.def("load_triton",
              [](const std::string& text) { return with_triton_errors([&] { return triton::load(text); }); });
  library.def("launch_triton", launch_triton);
}

}  // namespace
}  // namespace anygpu::backend
