#pragma once

#include "kernels/layout.h"
#include "torch/runtime.h"

// Tensors and scalars as the kernels see them.
namespace anygpu::backend {

using namespace kernels;
using at::Scalar;
using at::ScalarType;
using at::Tensor;
using c10::IntArrayRef;

// Hands the call to the CPU unless `condition` holds. The CPU then raises its own error if the arguments are
// bad.
inline void expect(bool condition) {
  if (!condition) throw lang::Unsupported("no kernel takes these arguments");
}

// An absent argument is an undefined tensor.
inline Tensor given(const std::optional<Tensor>& tensor) { return tensor.value_or(Tensor()); }

inline Tensor at_least_1d(const Tensor& tensor) { return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor; }
inline bool is_index(const Tensor& index) {
  return index.scalar_type() == at::kLong || index.scalar_type() == at::kInt;
}

// Sets of dtypes.
enum Types : uint8_t {
  kBool = 1,
  kInteger = 2,
  kFloat = 4,
  kComplex = 8,
  kIntegral = kBool | kInteger,
  kSigned = kInteger | kFloat,
  kReal = kIntegral | kFloat,
  kFloating = kFloat | kComplex,
  kNumber = kSigned | kComplex,
  kAll = kReal | kComplex,
};
bool is_in(Types types, ScalarType dtype);

DType to_dtype(ScalarType dtype);
// What the CPU computes a dtype in: float for the 16-bit floats.
inline ScalarType math_dtype(ScalarType dtype) { return at::toOpMathType(dtype); }
inline Type math_type(ScalarType dtype) { return value_type(to_dtype(dtype)); }
inline Dims to_dims(IntArrayRef sizes) { return {sizes.begin(), sizes.end()}; }

// Raises the mixed-device error unless the tensor is on an anygpu device.
queue::Queue& queue_of(const at::TensorBase& tensor);
Tensor empty(IntArrayRef sizes, const at::TensorOptions& options);
Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, const at::TensorOptions& options);

// The tensor's memory, ignoring its lazy conjugation and negation, with elements of `dtype`.
View raw_view(const at::TensorBase& tensor, DType dtype, bool writes);
View view_of(const at::TensorBase& tensor);
View output_of(const at::TensorBase& tensor);
// A dtype of the same size that any GPU can move without changing a bit.
DType bits_dtype(const at::TensorBase& tensor);
// The view of `tensor`, broadcast to `rank` axes.
View broadcast(View view, IntArrayRef sizes, size_t rank);
// The view of a reduction's result, with or without the reduced axes, laid over the input's shape.
View spread(View view, AxisSet reduced, size_t rank);

// A tensor broadcast to `rank` axes, and cast to `as`. A CPU scalar becomes a constant.
Operand element(const at::TensorBase& tensor, size_t rank, ScalarType as);
inline Operand element(const at::TensorBase& tensor, size_t rank) {
  return element(tensor, rank, tensor.scalar_type());
}
inline Operand element(const at::TensorBase& tensor) { return element(tensor, tensor.dim()); }
// Raises the CPU's error if the value does not fit.
Operand scalar(const Scalar& value, ScalarType dtype);
inline Operand math_scalar(const Scalar& value, ScalarType dtype) { return scalar(value, math_dtype(dtype)); }
// Tells a function which dtype its values are stored in.
inline Operand dtype_option(ScalarType dtype) { return Operand::option(static_cast<int>(to_dtype(dtype))); }
// The place along one axis, or in row-major order.
Operand coordinate(size_t rank, size_t axis);
inline Operand flat_position(IntArrayRef sizes) {
  return Operand::position(row_major_strides(to_dims(sizes)));
}

// The offset in `tensor` of the current place, which has `rank` axes: the tensor's first `leading` axes, and
// then others.
Operand leading_offset(const at::TensorBase& tensor, size_t leading, size_t rank);
inline Operand table(const at::TensorBase& tensor) { return Operand::table(view_of(tensor)); }
inline Operand output_table(const at::TensorBase& tensor) { return Operand::output_table(output_of(tensor)); }
// Unless the one element of `condition` is true, the next synchronisation raises `message`.
void assert_on_device(const Tensor& condition, const std::string& message);

void map_into(const at::TensorBase& output, Function function, Operands operands);

// A TensorIterator's work, as a map.
struct Iteration {
  explicit Iteration(const at::TensorIteratorBase& iter);

  Dims strides(int operand) const;
  Operand input(int index, ScalarType as) const;
  // All inputs, in the common dtype.
  Operands inputs() const;
  Views outputs() const;
  // Stores the function's results, cast to the outputs' dtypes.
  void store(Function function, Operands operands) const;
  // The same, but results are first rounded to the common dtype, as on the CPU.
  void run(Function function, Operands operands) const;

  const at::TensorIteratorBase& iter;
  Dims shape;
};

// Applies `function` to the inputs, in their common dtype, and then to `extra`.
void pointwise(const at::TensorIteratorBase& iter, Types types, Function function,
               std::initializer_list<Operand> extra = {});
// The same for an operator with no meta function, whose tensors share one floating dtype. `out` may be
// undefined.
Tensor map_floats(const Tensor& out, at::TensorList inputs, Function function,
                  std::initializer_list<Operand> extra = {});

}  // namespace anygpu::backend
