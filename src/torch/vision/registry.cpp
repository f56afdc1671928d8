#include "torch/registry.h"

#include <ATen/autocast_mode.h>

namespace anygpu::backend {
namespace {

// Boxed, since a typed kernel that disagreed with a later schema would make `import torchvision` fail.
class VisionKernel final : public c10::OperatorKernel {
 public:
  VisionKernel(const char* name, c10::KernelFunction kernel, size_t count)
      : name_(name), kernel_(std::move(kernel)), count_(count) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    if (op.schema().arguments().size() != count_)
      return fall_back(op, stack, "torchvision has changed its arguments");
    const queue::OperatorScope scope(name_);
    torch::jit::Stack call = torch::jit::last(*stack, count_).vec();
    try {
      with_torch_errors([&] { kernel_.callBoxed(op, keys, &call); });
    } catch (const lang::Unsupported& why) {
      return fall_back(op, stack, why.what());
    }
    torch::jit::drop(*stack, count_);
    stack->insert(stack->end(), call.begin(), call.end());
  }

 private:
  const char* name_;
  c10::KernelFunction kernel_;
  size_t count_;
};

// CUDA's rule: the operator runs in float32, and a floating result gets the first argument's dtype back.
void in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const size_t first = stack->size() - op.schema().arguments().size();
  const ScalarType dtype = (*stack)[first].toTensor().scalar_type();
  for (c10::IValue& argument : std::span(*stack).subspan(first)) {
    if (argument.isTensor())
      argument = at::autocast::cached_cast(at::kFloat, argument.toTensor(), kDeviceType);
  }
  op.callBoxed(stack);
  if (const Tensor result = (*stack)[first].toTensor(); result.is_floating_point())
    (*stack)[first] = result.to(dtype);
}

TORCH_LIBRARY_IMPL(torchvision, AutocastPrivateUse1, library) {
  for (const char* name : {"nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&in_float32>());
}

}  // namespace

void implement_vision(const char* name, c10::KernelFunction kernel, size_t argument_count) {
  static auto* const library = new torch::Library(torch::Library::IMPL, "torchvision",
                                                  c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunctor(
                          std::make_unique<VisionKernel>(name, std::move(kernel), argument_count)));
}

}  // namespace anygpu::backend
