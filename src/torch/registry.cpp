#include "torch/registry.h"

namespace anygpu::backend {
namespace {

std::optional<c10::OperatorHandle> find_operator(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchema(
      {"aten::" + name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
}

bool overlap(const torch::jit::Stack& outputs, const torch::jit::Stack& inputs) {
  return std::ranges::any_of(outputs, [&](const c10::IValue& output) {
    return at::has_internal_overlap(output.toTensor()) == at::MemOverlap::Yes ||
           std::ranges::any_of(inputs, [&](const c10::IValue& input) {
             return input.isTensor() && input.toTensor().defined() &&
                    output.toTensor().is_alias_of(input.toTensor());
           });
  });
}

class OutForm final : public c10::OperatorKernel {
 public:
  OutForm(c10::OperatorHandle functional, Resized resized)
      : functional_(std::move(functional)), resized_(resized) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const size_t count = op.schema().returns().size();
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, op.schema().arguments().size());
    torch::jit::Stack results(arguments.begin(), arguments.end() - count);
    const torch::jit::Stack outputs(arguments.end() - count, arguments.end());
    // The CPU knows which overlaps and which casts each operator allows.
    if (overlap(outputs, results)) return fall_back(op, stack);
    functional_.callBoxed(results);
    for (size_t i = 0; i < count; ++i) {
      const Tensor &output = outputs[i].toTensor(), &result = results[i].toTensor();
      if (output.dtype() != result.dtype() || output.device() != result.device()) return fall_back(op, stack);
    }
    for (size_t i = 0; i < count; ++i) {
      const Tensor &output = outputs[i].toTensor(), &result = results[i].toTensor();
      if (at::native::resize_output(output, result.sizes()) && resized_ == Resized::AsResult &&
          result.is_non_overlapping_and_dense())
        output.as_strided_(result.sizes(), result.strides());
      output.copy_(result);
    }
    torch::jit::drop(*stack, arguments.size());
    stack->insert(stack->end(), outputs.begin(), outputs.end());
  }

 private:
  c10::OperatorHandle functional_;
  Resized resized_;
};

}  // namespace

torch::Library& aten_library() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  return *library;
}

c10::OperatorHandle aten_operator(const std::string& name) {
  const std::optional<c10::OperatorHandle> op = find_operator(name);
  TORCH_CHECK(op, "this PyTorch has no operator aten::", name);
  return *op;
}

void implement_out(const std::string& name, const std::string& functional, Resized resized) {
  aten_library().impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                        std::make_unique<OutForm>(aten_operator(functional), resized)));
}

Names::Names(const char* functional_name, const char* out_name)
    : functional(functional_name), in_place(functional) {
  const size_t dot = std::min(functional.find('.'), functional.size());
  const std::string base = functional.substr(0, dot);
  if (!find_operator(in_place.insert(dot, "_"))) in_place.clear();
  if (out_name != nullptr) {
    out = base + "." + out_name;
    return;
  }
  for (const std::string& candidate : {functional + "_out", base + ".out", base + ".grad_input"}) {
    if (out.empty() && find_operator(candidate)) out = candidate;
  }
}

void Outputs::prepare(int64_t index, IntArrayRef sizes, IntArrayRef strides,
                      const at::TensorOptions& options) {
  Tensor& tensor = tensors[index];
  if (form == Form::Functional) {
    tensor = strides.empty() ? empty(sizes, options) : empty_strided(sizes, strides, options);
    return;
  }
  if (form == Form::InPlace) {
    TORCH_CHECK(options.dtype() == tensor.dtype(), "Bad in-place call: input tensor dtype ", tensor.dtype(),
                " and output tensor dtype ", options.dtype(), " should match");
    TORCH_CHECK(sizes == tensor.sizes(), "Bad in-place call: input tensor size ", tensor.sizes(),
                " and output tensor size ", sizes, " should match");
  }
  TORCH_CHECK(options.dtype() == tensor.dtype(), "Expected out tensor to have dtype ", options.dtype(),
              ", but got ", tensor.dtype(), " instead");
  TORCH_CHECK(options.device() == tensor.device(), "Expected out tensor to have device ", options.device(),
              ", but got ", tensor.device(), " instead");
  if (!at::native::resize_output(tensor, sizes)) return;
  if (!strides.empty()) {
    tensor.as_strided_(sizes, strides);
  } else if (const auto format = options.memory_format_opt()) {
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
}

}  // namespace anygpu::backend
