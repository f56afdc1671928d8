#include "torch/registry.h"

namespace anygpu::backend {
namespace {

std::optional<c10::OperatorHandle> find_operator(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchema(
      {"aten::" + name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
}

const std::vector<c10::OperatorHandle>& aten_operators() {
  static const std::vector<c10::OperatorHandle> kAll = [] {
    std::vector<c10::OperatorHandle> all;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
      if (op && name.name.starts_with("aten::")) all.push_back(*op);
    }
    return all;
  }();
  return kAll;
}

struct BoxedFunction final : c10::OperatorKernel {
  explicit BoxedFunction(Boxed* function) : function(function) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) const {
    function(op, stack);
  }

  Boxed* function;
};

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
    if (overlap(outputs, results)) return fall_back(op, stack, "an output overlaps an input");
    functional_.callBoxed(results);
    for (size_t i = 0; i < count; ++i) {
      const Tensor &output = outputs[i].toTensor(), &result = results[i].toTensor();
      if (output.dtype() != result.dtype() || output.device() != result.device())
        return fall_back(op, stack, "an output is not of the result's dtype");
    }
    for (size_t i = 0; i < count; ++i) {
      const Tensor &output = outputs[i].toTensor(), &result = results[i].toTensor();
      if (at::native::resize_output(output, result.sizes()) && resized_ == Resized::AsResult &&
          at::has_internal_overlap(result) != at::MemOverlap::Yes)
        output.set_(output.storage(), output.storage_offset(), result.sizes(), result.strides());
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

torch::Library& library_for(c10::DispatchKey key) {
  static auto* const libraries = new std::deque<torch::Library>();
  return libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

torch::Library& aten_library() {
  static torch::Library& library = library_for(c10::DispatchKey::PrivateUse1);
  return library;
}

void implement_like(torch::Library& library, c10::DispatchKey ours, c10::DispatchKey theirs,
                    std::string_view names, Boxed* kernel) {
  const std::string listed = " " + std::string(names) + " ";
  for (const c10::OperatorHandle& op : aten_operators()) {
    if (!op.hasKernelForDispatchKey(theirs) || op.hasKernelForDispatchKey(ours)) continue;
    std::string base = op.operator_name().name.substr(std::strlen("aten::"));
    if (base.ends_with('_')) base.pop_back();
    if (!names.empty() && listed.find(" " + base + " ") == std::string::npos) continue;
    library.impl(c10::toString(op.operator_name()).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedFunction>(kernel)));
  }
}

c10::OperatorHandle aten_operator(const std::string& name) {
  const std::optional<c10::OperatorHandle> op = find_operator(name);
  TORCH_CHECK(op, "this PyTorch has no operator aten::", name);
  return *op;
}

void implement_out(const std::string& functional, Resized resized, std::string name) {
  if (name.empty()) name = out_name(functional);
  aten_library().impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                        std::make_unique<OutForm>(aten_operator(functional), resized)));
}

// The class of add.Tensor is structured_add_Tensor, so the dot may stand for any underscore.
std::string structured_name(std::string_view meta_class) {
  constexpr std::string_view kPrefix = "structured_";
  const std::string joined(meta_class.substr(meta_class.find(kPrefix) + kPrefix.size()));
  std::string name = joined;
  for (size_t dot = joined.size(); !find_operator(name) && --dot > 0;) {
    if (joined[dot] == '_') (name = joined)[dot] = '.';
  }
  return name;
}

std::string in_place_name(std::string functional) {
  return find_operator(functional.insert(std::min(functional.find('.'), functional.size()), "_")) ? functional
                                                                                                  : "";
}

std::string out_name(const std::string& functional) {
  const c10::FunctionSchema& schema = aten_operator(functional).schema();
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  for (const c10::OperatorHandle& other : aten_operators()) {
    const std::span all(other.schema().arguments());
    if (other.schema().name() != schema.name() || all.empty() || !all.back().is_out()) continue;
    if (std::ranges::equal(all.first(all.size() - schema.returns().size()), schema.arguments(), same))
      return c10::toString(other.operator_name()).substr(std::strlen("aten::"));
  }
  TORCH_CHECK(false, "this PyTorch has no out= form of aten::", functional);
}

void Outputs::prepare(int64_t index, IntArrayRef sizes, IntArrayRef strides,
                      const at::TensorOptions& options) {
  if (form == Form::Functional) {
    made[index] = strides.empty() ? empty(sizes, options) : empty_strided(sizes, strides, options);
    return;
  }
  const Tensor& tensor = *given[index];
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
