#include "torch/registry.h"

// PyTorch's foreach operators loop over their tensors. Counting each as one call lets the queue fuse a
// tensor's share of one with its share of the next, so an optimizer's step is one kernel a parameter.
namespace anygpu::backend {
namespace {

constexpr c10::DispatchKey kEveryDevice = c10::DispatchKey::CompositeExplicitAutograd;

void loop_as_one_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto loop = [&] { op.callBoxedForDispatchKey(kEveryDevice, *stack); };
  queue::Queue* queue = vulkan::if_open(current_device());
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!argument.isTensorList() || argument.toListRef().empty()) continue;
    const Tensor& first = argument.toListRef()[0].toTensor();
    if (first.is_privateuseone()) queue = &queue_of(first);
  }
  with_torch_errors([&] { queue != nullptr ? queue->as_one_call(loop) : loop(); });
}

}  // namespace

ANYGPU_OPERATORS {
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::_foreach_") || !op->hasKernelForDispatchKey(kEveryDevice))
      continue;
    aten_library().impl(c10::toString(name).c_str(),
                        torch::CppFunction::makeFromBoxedFunction<&loop_as_one_call>());
  }
}

}  // namespace anygpu::backend
