#include <ATen/native/SpectralOpsUtils.h>

#include "ops/products.h"
#include "torch/registry.h"

namespace anygpu::backend::fft {
namespace {

// The CPU's layout: the other axes, and then the transformed ones, each in the order of the input's strides.
// A real transform's halved axis stays last.
Tensor laid_out(T input, IntArrayRef sizes, IntArrayRef dims, bool is_real, ScalarType dtype) {
  at::DimVector order;
  for (int64_t axis = 0; axis < input.dim(); ++axis) {
    if (std::ranges::find(dims, axis) == dims.end()) order.push_back(axis);
  }
  const auto outer = [&](int64_t a, int64_t b) { return input.stride(a) > input.stride(b); };
  std::ranges::stable_sort(order, outer);
  order.append(dims.begin(), dims.end());
  std::stable_sort(order.end() - dims.size(), order.end() - (is_real ? 1 : 0), outer);
  return at::empty_permuted(sizes, order, input.options().dtype(dtype));
}

double scale_of(IntArrayRef sizes, IntArrayRef dims, int64_t normalization) {
  using native::fft_norm_mode;
  double count = 1;
  for (const int64_t dim : dims) count *= static_cast<double>(sizes[dim]);
  const auto mode = static_cast<fft_norm_mode>(normalization);
  return mode == fft_norm_mode::none ? 1 : 1 / (mode == fft_norm_mode::by_n ? count : std::sqrt(count));
}

// As on CUDA, float16 and complex32 give 16-bit results, and bfloat16 gives 32-bit ones.
ScalarType result_dtype(ScalarType input, ScalarType exact) {
  if (c10::toRealValueType(input) != at::kHalf) return exact;
  return at::isComplexType(exact) ? at::kComplexHalf : at::kHalf;
}

// Before PyTorch 2.16, the CPU may refuse an empty batch.
bool has_lines(T self, IntArrayRef dims) {
  const auto has_points = [&](int64_t dim) { return self.size(dim) > 0; };
  return self.numel() > 0 || (TORCH_VERSION_MINOR >= 16 && std::ranges::all_of(dims, has_points));
}

Tensor complex_to_complex(T self, IntArrayRef dims, int64_t normalization, bool forward) {
  expect_valid(is_in(kComplex, self.scalar_type()) && has_lines(self, dims));
  if (dims.empty()) return self.clone();
  return computed(laid_out(self, self.sizes(), dims, false, self.scalar_type()), ops::fft, self,
                  to_dims(dims), forward, scale_of(self.sizes(), dims, normalization));
}

Tensor real_to_complex(T self, IntArrayRef dims, int64_t normalization, bool onesided) {
  expect_valid(is_in(kFloat, self.scalar_type()) && has_lines(self, dims) && !dims.empty());
  const ScalarType exact = c10::toComplexType(math_dtype(self.scalar_type()));
  at::DimVector sizes(self.sizes());
  if (onesided) sizes[dims.back()] = sizes[dims.back()] / 2 + 1;
  Dims halved_first = to_dims(dims);
  std::ranges::rotate(halved_first, halved_first.end() - 1);
  return computed(laid_out(self, sizes, dims, true, result_dtype(self.scalar_type(), exact)), ops::fft, self,
                  halved_first, true, scale_of(self.sizes(), dims, normalization));
}

Tensor complex_to_real(T self, IntArrayRef dims, int64_t normalization, int64_t length) {
  expect_valid(is_in(kComplex, self.scalar_type()) && has_lines(self, dims) && !dims.empty() && length > 0 &&
               self.size(dims.back()) > length / 2);
  const int64_t last = dims.back();
  const Tensor half = complex_to_complex(self.to(math_dtype(self.scalar_type())),
                                         dims.slice(0, dims.size() - 1), normalization, false);
  at::DimVector sizes(self.sizes());
  sizes[last] = length;
  const Tensor out =
      laid_out(dims.size() > 1 ? half : self, sizes, last, true, c10::toRealValueType(self.scalar_type()));
  return computed(out, ops::inverse_real_fft, half, last, scale_of(sizes, last, normalization));
}

// torch.fft's functions refuse 16-bit floats on devices that PyTorch does not list, before any kernel is
// reached. So they are given 32-bit ones, and their result is rounded once.
void widen_around(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr c10::DispatchKey kComposite = c10::DispatchKey::CompositeImplicitAutograd;
  c10::IValue& input = (*stack)[stack->size() - op.schema().arguments().size()];
  const ScalarType dtype = input.toTensor().scalar_type();
  if (!is_in(kFloating, dtype) || dtype == math_dtype(dtype))
    return op.callBoxedForDispatchKey(kComposite, *stack);
  input = input.toTensor().to(math_dtype(dtype));
  const Tensor out = op.schema().is_mutable() ? torch::jit::pop(*stack).toTensor() : Tensor();
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(op.schema().name().c_str(), "")
      .callBoxedForDispatchKey(kComposite, *stack);
  const Tensor result = torch::jit::pop(*stack).toTensor();
  if (!out.defined()) return torch::jit::push(*stack, result.to(result_dtype(dtype, result.scalar_type())));
  TORCH_CHECK(
      is_in(result.is_complex() ? kComplex : kFloat, out.scalar_type()) && out.device() == result.device(),
      op.schema().name(), " cannot write a result of ", result.toString(), " to ", out.toString());
  native::resize_output_symint(out, result.sym_sizes());
  stack->emplace_back(out.copy_(result));
}

void add_public_functions(torch::Library& library) {
  for (const std::string kind : {"fft_", "fft_i", "fft_r", "fft_ir", "fft_h", "fft_ih"}) {
    for (const char* rest : {"fft", "fft2", "fftn", "fft.out", "fft2.out", "fftn.out"})
      library.impl((kind + rest).c_str(), torch::CppFunction::makeFromBoxedFunction<&widen_around>());
  }
}

}  // namespace

ANYGPU_OPERATORS {
  implement_with_out("_fft_c2c", complex_to_complex, Resized::Contiguous);
  implement_with_out("_fft_r2c", real_to_complex, Resized::Contiguous);
  implement_with_out("_fft_c2r", complex_to_real, Resized::Contiguous);
  add_public_functions(aten_library());
}

// They have no derivatives of their own: autograd must see the operators that they call.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { add_public_functions(library); }

}  // namespace anygpu::backend::fft
