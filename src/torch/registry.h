#pragma once

#include "queue/operator_name.h"
#include "torch/operands.h"

// Registers kernels for ATen's operators. A kernel that throws lang::Unsupported hands its call to the CPU.
namespace anygpu::backend {

// Runs a block when the library loads.
#define ANYGPU_OPERATORS                                                      \
  static void C10_CONCATENATE(register_, __LINE__)();                         \
  [[maybe_unused]] static const bool C10_CONCATENATE(kRegistered, __LINE__) = \
      (C10_CONCATENATE(register_, __LINE__)(), true);                         \
  static void C10_CONCATENATE(register_, __LINE__)()

torch::Library& aten_library();
c10::OperatorHandle aten_operator(const std::string& name);

// The wrappers depend on the signature alone, which keeps the build quick.
template <class Result, class... Parameters>
void implement(const std::string& name, Result (*kernel)(Parameters...)) {
  aten_library().impl(name.c_str(), [kernel, op = aten_operator(name)](Parameters... arguments) -> Result {
    const queue::OperatorScope scope(op.operator_name().name.c_str());
    try {
      return with_torch_errors([&]() -> Result { return kernel(arguments...); });
    } catch (const lang::Unsupported&) {
      return c10::impl::BoxedKernelWrapper<Result(Parameters...)>::call(
          c10::BoxedKernel::makeFromFunction<&fall_back>(), op, {}, std::forward<Parameters>(arguments)...);
    }
  });
}

template <class Lambda>
  requires std::is_empty_v<Lambda>
void implement(const std::string& name, Lambda kernel) {
  implement(name, +kernel);
}

// The strides of an output that had to be resized.
enum class Resized : uint8_t { AsResult, Contiguous };
// Registers an `out=` form that copies the results of the operator `functional` into its outputs.
void implement_out(const std::string& name, const std::string& functional,
                   Resized resized = Resized::AsResult);

// Gives one of ATen's dispatch stubs its kernel, so that ATen's own function around the stub can be
// registered.
template <class Stub>
void implement_stub(Stub& stub, typename Stub::FnPtr kernel) {
  stub.set_privateuse1_dispatch_ptr(kernel);
}

// The outputs of a structured operator, made, checked or resized as PyTorch's generated wrappers do.
struct Outputs {
  enum class Form : uint8_t { Functional, InPlace, Out };

  void prepare(int64_t index, IntArrayRef sizes, IntArrayRef strides, const at::TensorOptions& options);

  Form form = Form::Functional;
  std::array<Tensor, 2> tensors;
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
  const Tensor& out(int64_t index = 0) const { return outputs.tensors[index]; }

  Outputs outputs;
};

// An argument as the dispatcher passes it, and as a meta function takes it.
template <class T>
struct Dispatched {
  using Type = T;
  static T to_meta(T argument) { return argument; }  // NOLINT(bugprone-return-const-ref-from-parameter)
};

template <>
struct Dispatched<at::OptionalScalarRef> {
  using Type = const std::optional<Scalar>&;
  static at::OptionalScalarRef to_meta(Type value) {
    return value ? at::OptionalScalarRef(*value) : at::OptionalScalarRef();
  }
};

template <>
struct Dispatched<at::OptionalTensorRef> {
  using Type = const std::optional<Tensor>&;
  static at::OptionalTensorRef to_meta(Type tensor) {
    return tensor && tensor->defined() ? at::OptionalTensorRef(*tensor) : at::OptionalTensorRef();
  }
};

// An operator's name, such as "add.Tensor". The names of its other forms follow from it, unless `out` is
// given.
struct Names {
  Names(const char* functional, const char* out = nullptr);

  std::string functional, in_place, out;
};

template <class Meta, class Kernel, class Signature = decltype(&Meta::meta)>
struct Forms;

template <class Meta, class Kernel, class Precomputed, class... Parameters>
struct Forms<Meta, Kernel, Precomputed (Meta::*)(Parameters...)> {
  template <class T>
  using In = typename Dispatched<T>::Type;
  using Form = Outputs::Form;

  static std::array<Tensor, 2> run(Outputs outputs, In<Parameters>... arguments) {
    Structured<Meta> op;
    op.outputs = std::move(outputs);
    [&](Parameters... converted) {
      op.meta(converted...);
      Kernel()(op, converted...);
    }(Dispatched<Parameters>::to_meta(arguments)...);
    return std::move(op.outputs.tensors);
  }

  template <class First, class... Rest>
  static void add_in_place(const std::string& name) {
    if constexpr (std::is_same_v<First, const Tensor&>) {
      implement(name, [](Tensor& self, In<Rest>... arguments) -> Tensor& {
        return run({Form::InPlace, {self}}, self, arguments...), self;
      });
    }
  }

  static void add(const Names& names) {
    implement(names.functional,
              [](In<Parameters>... arguments) -> Tensor { return std::move(run({}, arguments...)[0]); });
    implement(names.out, [](In<Parameters>... arguments, Tensor& out) -> Tensor& {
      return run({Form::Out, {out}}, arguments...), out;
    });
    if (!names.in_place.empty()) add_in_place<Parameters...>(names.in_place);
  }

  static void add_pair(const Names& names) {
    implement(names.functional, [](In<Parameters>... arguments) -> std::tuple<Tensor, Tensor> {
      return std::tuple_cat(run({}, arguments...));
    });
    implement(names.out, [](In<Parameters>... arguments, Tensor& first, Tensor& second) {
      run({Form::Out, {first, second}}, arguments...);
      return std::tie(first, second);
    });
  }
};

// Registers every form of a structured operator. After its meta function, `kernel(op, arguments...)` fills
// op.out().
template <class Meta, class Kernel>
void structured(const Names& names, Kernel) {
  Forms<Meta, Kernel>::add(names);
}

// The same for an operator with two outputs.
template <class Meta, class Kernel>
void structured_pair(const Names& names, Kernel) {
  Forms<Meta, Kernel>::add_pair(names);
}

inline void append_argument(Operands&, ScalarType, const Tensor&) {}
inline void append_argument(Operands& operands, ScalarType, bool flag) {
  operands.push_back(Operand::option(flag ? 1 : 0));
}
inline void append_argument(Operands& operands, ScalarType dtype, const Scalar& value) {
  operands.push_back(math_scalar(value, dtype));
}

// A pointwise operator in one row. `function` gets the tensors, then the operator's scalars and flags.
template <class Meta>
void pointwise(const Names& names, Types types, Function function) {
  static const std::pair<Types, Function> kRow(types, function);
  structured<Meta>(names, [](const at::TensorIteratorBase& iter, const auto&... arguments) {
    expect(is_in(kRow.first, iter.common_dtype()));
    const Iteration iteration(iter);
    Operands operands = iteration.inputs();
    (append_argument(operands, iter.common_dtype(), arguments), ...);
    iteration.run(kRow.second, std::move(operands));
  });
}

}  // namespace anygpu::backend
