#pragma once

#include <complex>

#include "kernels/skeletons.h"
#include "math/random.h"

// Operators over plain arrays. The caller checks the arguments, promotes dtypes and allocates the results.
namespace anygpu::ops {

using namespace kernels;
using namespace math;

// For a valid call that has no kernel. It must come before any launch that changes an input.
inline void expect(bool condition, const char* why_not) {
  if (!condition) throw Unsupported(why_not);
}

// What a dtype is computed in: narrow ones widen to 32 bits.
constexpr DType math_dtype(DType dtype) { return storage_type(value_type(dtype)); }
constexpr DType real_math_dtype(DType dtype) { return storage_type(real_type(value_type(dtype))); }

// A number on the host.
struct Number {
  Number(std::complex<double> value) : value(value) {}
  Number(double value) : value(value) {}
  template <std::integral T>
  Number(T whole) : value(static_cast<double>(whole)), whole(whole) {}

  // As a constant of `dtype`'s math_dtype.
  Operand as(DType dtype) const;

  std::complex<double> value;
  std::optional<int64_t> whole;
};

// A front end specialises this for its tensors, with `read` and `write`, and can then pass them as arrays.
template <class Tensor>
struct Foreign {};

// Strided elements with a shape, or one number on the host, or nothing. Negative axes count from the end.
struct Array {
  Array() = default;
  Array(const Storage* storage, DType dtype, int64_t offset, Dims shape, Dims strides)
      : storage(storage),
        dtype(dtype),
        offset(offset),
        shape(std::move(shape)),
        strides(std::move(strides)) {}
  Array(Number number, DType dtype) : dtype(dtype), constant(number) {}
  template <class Tensor>
    requires requires(const Tensor& tensor) { Foreign<Tensor>::read(tensor); }
  Array(const Tensor& tensor) : Array(Foreign<Tensor>::read(tensor)) {}

  bool exists() const { return storage != nullptr || constant; }
  Array or_else(Number number, DType as) const { return exists() ? *this : Array(number, as); }
  Launcher& launcher() const;
  Type type() const { return value_type(dtype); }
  int64_t rank() const { return std::ssize(shape); }
  int64_t size(int64_t axis) const { return shape[wrap(axis)]; }
  int64_t stride(int64_t axis) const { return strides[wrap(axis)]; }
  int64_t count() const { return product(shape); }
  int64_t count_along(AxisSet axes) const;
  bool is_contiguous() const;
  Dims strides_without(int64_t axis) const;

  View view() const;
  // The element at each place of a shape with `rank` axes, to which it is broadcast, cast to `as`.
  Operand element(size_t rank, DType as) const;
  Operand element(size_t rank) const { return element(rank, dtype); }
  // A vector's elements, laid along one of `rank` axes.
  Operand along(size_t rank, size_t axis) const;
  // A reduction's result, with or without the reduced axes, laid over the input's shape.
  View spread(AxisSet reduced, size_t rank) const;

  // These share its memory.
  Array slice(int64_t axis, int64_t first, int64_t end = INT64_MAX) const;
  Array select(int64_t axis, int64_t index) const;
  Array unsqueeze(int64_t axis) const;
  Array move_axis(int64_t from, int64_t to) const;
  Array unflatten(int64_t axis, int64_t outer, int64_t inner) const;
  Array flip(int64_t axis) const;
  // It must be contiguous.
  Array reshape(const Dims& sizes) const;
  // With a dtype of the same size that any GPU can move without changing a bit.
  Array as_bits() const;

  const Storage* storage = nullptr;
  DType dtype = DType::F32;
  int64_t offset = 0;
  Dims shape, strides;
  std::optional<Number> constant;
  std::shared_ptr<Storage> owner;  // of a temporary

 private:
  size_t wrap(int64_t axis) const { return axis < 0 ? axis + rank() : axis; }
};

// An array that an operator writes.
struct Output : Array {
  Output(Array array = {}) : Array(std::move(array)) {}
  template <class Tensor>
    requires requires(const Tensor& tensor) { Foreign<Tensor>::write(tensor); }
  Output(const Tensor& tensor) : Array(Foreign<Tensor>::write(tensor)) {}
};

DType bits_dtype(size_t bytes);

// These are contiguous temporaries.
Array empty(Launcher& launcher, const Dims& shape, DType dtype);
inline Array empty_like(const Array& model, std::optional<DType> dtype = {}) {
  return empty(model.launcher(), model.shape, dtype.value_or(model.dtype));
}
Array zeros(Launcher& launcher, const Dims& shape, DType dtype);
// These copy only if they must.
Array contiguous(const Array& array, std::optional<DType> dtype = {});
Array flatten(const Array& array, int64_t first, int64_t last);

// Broadcasts and casts.
void copy(const Output& to, const Array& from);
// `bits` is a constant of the output's own dtype. The default is zero.
void fill(const Output& out, Operand bits = {});

}  // namespace anygpu::ops
