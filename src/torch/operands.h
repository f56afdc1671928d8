#pragma once

#include "torch/runtime.h"

// Tensors and scalars as the operators see them.
namespace anygpu::backend {

using namespace kernels;
using at::Scalar;
using at::ScalarType;
using at::Tensor;
using c10::IntArrayRef;

using ops::Array;
using ops::expect;
using ops::Output;
using Optional = const std::optional<Tensor>&;

// For what PyTorch refuses on every device. The call goes to the CPU, which raises its own error.
inline void expect_valid(bool condition) { expect(condition, "the arguments seem invalid"); }

// An absent argument is an undefined tensor.
inline Tensor given(const std::optional<Tensor>& tensor) { return tensor.value_or(Tensor()); }

inline Tensor at_least_1d(const Tensor& tensor) { return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor; }
inline bool is_index(const Tensor& index) {
  return index.scalar_type() == at::kLong || index.scalar_type() == at::kInt;
}

// Under torch.func or in forward mode. Fused operators have no rules for those.
inline bool is_transformed(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.defined() && (tensor.key_set().has_any(kWrappers) || tensor._fw_grad(0).defined());
}

// Autocast stays on inside an operator that it has no rule for, and would narrow the products that one calls.
struct NoAutocast : c10::impl::ExcludeDispatchKeyGuard {
  NoAutocast() : ExcludeDispatchKeyGuard(c10::autocast_dispatch_keyset) {}
};

// Sets of dtypes.
enum Types : uint8_t {
  kBool = 1,
  kInteger = 2,
  kFloat = 4,
  kComplex = 8,
  // The CPU has few operators for these two, so the sets below leave them out.
  kWideUnsigned = 16,  // uint16, uint32 and uint64
  kFloat8 = 32,
  kIntegral = kBool | kInteger,
  kSigned = kInteger | kFloat,
  kReal = kIntegral | kFloat,
  kFloating = kFloat | kComplex,
  kNumber = kSigned | kComplex,
  kAll = kReal | kComplex,
};
constexpr Types operator|(Types a, Types b) { return static_cast<Types>(int{a} | int{b}); }
bool is_in(Types types, ScalarType dtype);
inline bool is_16_bit_float(ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }
// Hands the call to the CPU otherwise.
void expect_dtype(Types types, ScalarType dtype);
inline void expect_dtype(Types types, const at::TensorBase& tensor) {
  expect_dtype(types, tensor.scalar_type());
}

DType to_dtype(ScalarType dtype);
// What the CPU computes a dtype in: float for the 16-bit floats.
inline ScalarType math_dtype(ScalarType dtype) {
  if (is_in(kFloat8, dtype)) return at::kFloat;
  return is_in(kWideUnsigned, dtype) ? dtype : at::toOpMathType(dtype);  // which asserts on those
}
inline Dims to_dims(IntArrayRef sizes) { return {sizes.begin(), sizes.end()}; }

// Raises the mixed-device error unless the tensor is on an anygpu device.
queue::Queue& queue_of(const at::TensorBase& tensor);
Tensor empty(IntArrayRef sizes, const at::TensorOptions& options);
Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, const at::TensorOptions& options);

// `out`, once `op` has filled it.
template <class Out, class... Parameters>
Tensor computed(Tensor out, void (*op)(Out, Parameters...), std::type_identity_t<Parameters>... arguments) {
  return op(out, arguments...), out;
}

// The lowest and the highest of some integers, for one wait.
std::pair<int64_t, int64_t> host_extremes(const Tensor& integers);

// The axes that `dims` names; all of them if it is absent or empty.
AxisSet axes_of(const Tensor& self, at::OptionalIntArrayRef dims);
// The shape that is left after reducing.
at::DimVector reduced_shape(const Tensor& self, AxisSet axes, bool keepdim);

// The tensor's memory, ignoring its lazy conjugation and negation, with elements of `dtype`.
Array raw_array(const at::TensorBase& tensor, DType dtype, bool writes);
// The same as a view, but without its strides.
View raw_view(const at::TensorBase& tensor, DType dtype, bool writes);
inline Array bits_of(const at::TensorBase& tensor, bool writes) {
  return raw_array(tensor, ops::bits_dtype(tensor.itemsize()), writes);
}
// It borrows the memory, so the tensor must live until the operator returns. A CPU scalar becomes a number.
Array to_array(const at::TensorBase& tensor, bool writes);

// A tensor broadcast to `rank` axes, and cast to `as`. A CPU scalar becomes a constant.
Operand element(const at::TensorBase& tensor, size_t rank, ScalarType as);
inline Operand element(const at::TensorBase& tensor, size_t rank) {
  return element(tensor, rank, tensor.scalar_type());
}
// Raises the CPU's error if the value does not fit.
Operand scalar(const Scalar& value, ScalarType dtype);
inline Operand math_scalar(const Scalar& value, ScalarType dtype) { return scalar(value, math_dtype(dtype)); }

// A TensorIterator's work, as a map.
struct Iteration {
  explicit Iteration(const at::TensorIteratorBase& iter);

  View view(int operand) const;
  Operand input(int index, ScalarType as) const;
  // All inputs, in the common dtype.
  Operands inputs() const;
  Views outputs() const;
  // Stores the function's results, cast to the outputs' dtypes.
  void store(const Expression& expression) const;
  // The same, but results are first rounded to the common dtype, as on the CPU.
  void run(const Expression& expression) const;

  const at::TensorIteratorBase& iter;
  Dims shape;
};

// Applies `function` to the inputs, in their common dtype, and then to `extra`.
void pointwise(const at::TensorIteratorBase& iter, Types types, const Function& function,
               std::initializer_list<Operand> extra = {});
// The same, with no meta function, for tensors that share one floating dtype. `out` may be undefined.
Tensor map_floats(const Tensor& out, at::TensorList inputs, const Function& function,
                  std::initializer_list<Operand> extra = {});

}  // namespace anygpu::backend

template <class Tensor>
  requires std::derived_from<Tensor, at::TensorBase> || std::same_as<Tensor, std::optional<at::Tensor>>
struct anygpu::ops::Foreign<Tensor> {
  static Array read(const at::TensorBase& tensor) { return backend::to_array(tensor, false); }
  static Array read(const std::same_as<std::optional<at::Tensor>> auto& tensor) {
    return tensor ? read(*tensor) : Array();
  }
  static Array write(const at::TensorBase& tensor) { return backend::to_array(tensor, true); }
};
