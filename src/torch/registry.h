#pragma once

#include "torch/recall.h"
#include "torch/stubs.h"

// Registers kernels for ATen's operators. A kernel that throws lang::Unsupported hands its call to the CPU.
namespace anygpu::backend {

using namespace at::meta;
namespace native = at::native;
// Short names for the parameters that most schemas have.
using T = const Tensor&;
using S = const Scalar&;
using Iter = at::TensorIteratorBase;

// Runs a block when the library loads.
#define ANYGPU_OPERATORS                                                      \
  static void C10_CONCATENATE(register_, __LINE__)();                         \
  [[maybe_unused]] static const bool C10_CONCATENATE(kRegistered, __LINE__) = \
      (C10_CONCATENATE(register_, __LINE__)(), true);                         \
  static void C10_CONCATENATE(register_, __LINE__)()

// A new library that is never unloaded.
torch::Library& library_for(c10::DispatchKey key);
torch::Library& aten_library();
c10::OperatorHandle aten_operator(const std::string& name);
// Names such as "add.Tensor": of a meta class's operator, and of an operator's other forms, if it has them.
std::string structured_name(std::string_view meta_class);
std::string in_place_name(std::string functional);
std::string out_name(const std::string& functional);

// The wrappers depend on the signature alone, which keeps the build quick.
template <bool is_pointwise = false, class Result, class... Parameters>
void implement(const std::string& name, Result (*kernel)(Parameters...),
               torch::Library& library = aten_library()) {
  library.impl(name.c_str(), [kernel, op = aten_operator(name)](Parameters... arguments) -> Result {
    const queue::OperatorScope scope(op.operator_name().name.c_str());
    const uint64_t began = queue::write_clock.load(std::memory_order_relaxed);
    try {
      return with_torch_errors([&]() -> Result {
        if constexpr (is_pointwise) return recalled(kernel, arguments...);
        return kernel(arguments...);
      });
    } catch (const lang::Unsupported& why) {
      return c10::impl::BoxedKernelWrapper<Result(Parameters...)>::call(
          fallback_since(began, why.what()), op, {}, std::forward<Parameters>(arguments)...);
    }
  });
}

template <class Lambda>
  requires std::is_empty_v<Lambda>
void implement(const std::string& name, Lambda kernel) {
  implement(name, +kernel);
}

// One of ATen's overloaded functions, by its parameters.
template <class... Parameters>
constexpr auto overload = []<class Result>(Result (*function)(Parameters...)) { return function; };

// The strides of an output that had to be resized.
enum class Resized : uint8_t { AsResult, Contiguous };
// Registers an `out=` form, by default the operator's own, that copies the results of `functional`.
void implement_out(const std::string& functional, Resized resized = Resized::AsResult, std::string name = {});

void implement_with_out(const std::string& name, auto kernel, Resized resized = Resized::AsResult) {
  implement(name, kernel);
  implement_out(name, resized);
}

// Registers `kernel` for the operators that have one for `theirs`, and none yet for `ours`. `names` narrows
// that to all forms of some operators, separated by spaces.
using Boxed = c10::BoxedKernel::BoxedKernelFunction;
void implement_like(torch::Library& library, c10::DispatchKey ours, c10::DispatchKey theirs,
                    std::string_view names, Boxed* kernel);

// Another backend's kernel, which must never read a tensor's memory itself.
template <c10::DispatchKey theirs>
void borrowed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(theirs, *stack);
}

// The outputs of a structured operator, made, checked or resized as PyTorch's generated wrappers do.
struct Outputs {
  enum class Form : uint8_t { Functional, InPlace, Out };

  void prepare(int64_t index, IntArrayRef sizes, IntArrayRef strides, const at::TensorOptions& options);

  const Tensor& operator[](int64_t index) const {
    return form == Form::Functional ? made[index] : *given[index];
  }

  Form form = Form::Functional;
  std::array<const Tensor*, 2> given = {};
  std::array<Tensor, 2> made;
};

#if __has_include(<ATen/core/Dimname.h>)
#define ANYGPU_NAMES_PARAMETER , at::DimnameList names
#define ANYGPU_NAMES , names
#else
#define ANYGPU_NAMES_PARAMETER
#define ANYGPU_NAMES
#endif

// PyTorch's checks and shape logic for one operator. Kernels take any strides, so no output needs a proxy.
template <class Meta>
struct Structured final : Meta {
  void set_output_raw_strided(int64_t index, IntArrayRef sizes, IntArrayRef strides,
                              at::TensorOptions options ANYGPU_NAMES_PARAMETER) override {
    outputs.prepare(index, sizes, strides, options);
    if constexpr (std::is_base_of_v<at::TensorIteratorBase, Meta>)
      Meta::set_output_raw_strided(index, sizes, strides, options ANYGPU_NAMES);
  }

  void set_output_strided(int64_t index, IntArrayRef sizes, IntArrayRef strides,
                          at::TensorOptions options ANYGPU_NAMES_PARAMETER) override {
    set_output_raw_strided(index, sizes, strides, options ANYGPU_NAMES);
  }

  const Tensor& maybe_get_output(int64_t index) override { return out(index); }
  const Tensor& out(int64_t index = 0) const { return outputs[index]; }

  Outputs outputs;
};

// An argument as the dispatcher passes it, and as a meta function takes it.
template <class Parameter>
using In = std::conditional_t<
    std::same_as<Parameter, at::OptionalScalarRef>, const std::optional<Scalar>&,
    std::conditional_t<std::same_as<Parameter, at::OptionalTensorRef>, Optional, Parameter>>;

template <class Parameter>
Parameter to_meta(In<Parameter> argument) {
  if constexpr (std::same_as<In<Parameter>, Parameter>) {
    return argument;  // NOLINT(bugprone-return-const-ref-from-parameter)
  } else if constexpr (std::same_as<In<Parameter>, Optional>) {
    return argument && argument->defined() ? Parameter(*argument) : Parameter();
  } else {
    return argument ? Parameter(*argument) : Parameter();
  }
}

template <class Meta, class Kernel, class Signature = decltype(&Meta::meta)>
struct Forms;

template <class Meta, class Kernel, class Precomputed, class... Parameters>
struct Forms<Meta, Kernel, Precomputed (Meta::*)(Parameters...)> {
  using Form = Outputs::Form;

  static std::array<Tensor, 2> run(Outputs outputs, In<Parameters>... arguments) {
    Structured<Meta> op;
    op.outputs = std::move(outputs);
    [&](Parameters... converted) {
      op.meta(converted...);
      Kernel()(op, converted...);
    }(to_meta<Parameters>(arguments)...);
    return std::move(op.outputs.made);
  }

  // A meta function that builds a TensorIterator is that of a pointwise operator.
  static constexpr bool kIsPointwise = std::is_base_of_v<at::TensorIteratorBase, Meta>;

  template <class First, class... Rest>
  static void add_in_place(const std::string& name) {
    if constexpr (std::is_same_v<First, const Tensor&>) {
      implement<kIsPointwise>(
          name, +[](Tensor& self, In<Rest>... arguments) -> Tensor& {
            return run({Form::InPlace, {&self}}, self, arguments...), self;
          });
    }
  }

  static void add(const std::string& name, std::integral_constant<int, 1>) {
    implement<kIsPointwise>(
        name, +[](In<Parameters>... arguments) -> Tensor { return std::move(run({}, arguments...)[0]); });
    implement(out_name(name), [](In<Parameters>... arguments, Tensor& out) -> Tensor& {
      return run({Form::Out, {&out}}, arguments...), out;
    });
    if (!in_place_name(name).empty()) add_in_place<Parameters...>(in_place_name(name));
  }

  static void add(const std::string& name, std::integral_constant<int, 2>) {
    implement(name, [](In<Parameters>... arguments) -> std::tuple<Tensor, Tensor> {
      return std::tuple_cat(run({}, arguments...));
    });
    implement(out_name(name), [](In<Parameters>... arguments, Tensor& first, Tensor& second) {
      run({Form::Out, {&first, &second}}, arguments...);
      return std::tie(first, second);
    });
  }
};

// Registers every form of an operator. After its meta function, `kernel(op, arguments...)` fills op.out().
template <class Meta, int outputs = 1, class Kernel>
void structured(Kernel) {
  const std::string name = structured_name(c10::util::get_fully_qualified_type_name<Meta>());
  Forms<Meta, Kernel>::add(name, std::integral_constant<int, outputs>());
}

inline void append_argument(Operands&, ScalarType, const auto&) {}
inline void append_argument(Operands& operands, ScalarType dtype, const Scalar& value) {
  operands.push_back(math_scalar(value, dtype));
}

// A pointwise operator in one row. `function` gets the tensors, then the operator's scalars. `rough` takes
// its place for 16-bit floats.
template <class Meta>
void pointwise(Types types, Function function, std::optional<Function> rough = {}) {
  static const std::pair<Types, Function> kRow(types, function);
  static const Function kRough = rough.value_or(function);
  structured<Meta>([](const at::TensorIteratorBase& iter, const auto&... arguments) {
    expect_dtype(kRow.first, iter.common_dtype());
    const Iteration iteration(iter);
    Expression expression = {is_16_bit_float(iter.common_dtype()) ? kRough : kRow.second, iteration.inputs()};
    (append_argument(expression.operands, iter.common_dtype(), arguments), ...);
    iteration.run(expression);
  });
}

// Kernels for torchvision's operators. They are registered by name, whether or not torchvision ever loads.

// A call goes to the CPU if the kernel throws lang::Unsupported, or if torchvision has changed its arguments.
void implement_vision(const char* name, c10::KernelFunction kernel, size_t argument_count);

template <class Result, class... Parameters>
void implement_vision(const char* name, Result (*kernel)(Parameters...)) {
  implement_vision(name, c10::KernelFunction::makeFromUnboxedRuntimeFunction(kernel), sizeof...(Parameters));
}

}  // namespace anygpu::backend
