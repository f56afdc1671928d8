#pragma once

#include "torch/registry.h"

// Structured operators whose kernel is ATen's own, because it only calls stubs and other operators.
namespace anygpu::backend {

// Such a kernel relies on the strides that its meta function asks for, so an output with others gets a proxy.
// The CPU's wrapper cannot be borrowed: it would put that proxy on the CPU.
template <class Kernel>
struct WithProxies final : Kernel {
  void set_output_raw_strided(int64_t index, IntArrayRef sizes, IntArrayRef strides,
                              at::TensorOptions options ANYGPU_NAMES_PARAMETER) override {
    Outputs{Outputs::Form::Out, {&written[index]}}.prepare(0, sizes, strides, options);
  }

  void set_output_strided(int64_t index, IntArrayRef sizes, IntArrayRef strides,
                          at::TensorOptions options ANYGPU_NAMES_PARAMETER) override {
    set_output_raw_strided(index, sizes, strides, options ANYGPU_NAMES);
    if (written[index].strides() != strides) written[index] = at::empty_strided(sizes, strides, options);
  }

  const Tensor& maybe_get_output(int64_t index) override { return written[index]; }

  std::vector<Tensor> written;
};

template <class Kernel, class Schema>
struct Portable;

template <class Kernel, class Result, class... Parameters>
struct Portable<Kernel, Result(Parameters...)> {
  static constexpr size_t kOutputs = (std::same_as<Parameters, Tensor&> + ...),
                          kInputs = sizeof...(Parameters) - kOutputs;

  static Result run(Parameters... arguments) {
    const NoAutocast no_autocast;
    const auto all = std::tie(arguments...);
    return [&]<size_t... I, size_t... O>(std::index_sequence<I...>, std::index_sequence<O...>) -> Result {
      WithProxies<Kernel> op;
      op.written = {std::get<kInputs + O>(all)...};
      op.meta(std::get<I>(all)...);
      op.impl(std::get<I>(all)..., op.written[O]...);
      const auto settle = [](const Tensor& out, const Tensor& written) {
        if (!out.is_same(written)) out.copy_(written);
      };
      (settle(std::get<kInputs + O>(all), op.written[O]), ...);
      return {std::get<kInputs + O>(all)...};
    }(std::make_index_sequence<kInputs>(), std::make_index_sequence<kOutputs>());
  }
};

// `Operator` is the `out=` form, which the default of the functional one calls.
template <class Kernel, class Operator>
void portable() {
  implement(std::string(Operator::name).substr(std::strlen("aten::")) + "." + Operator::overload_name,
            Portable<Kernel, typename Operator::schema>::run);
}

}  // namespace anygpu::backend
