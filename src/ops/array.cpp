#include "ops/array.h"

namespace anygpu::ops {
namespace {

// With `count` items from `first` on replaced by `others`.
Dims spliced(const Dims& dims, size_t first, size_t count, const Dims& others = {}) {
  Dims result(dims.begin(), dims.begin() + first);
  for (const int64_t other : others) result.push_back(other);
  for (size_t i = first + count; i < dims.size(); ++i) result.push_back(dims[i]);
  return result;
}

Array with_axes(Array array, size_t first, size_t count, const Dims& sizes = {}, const Dims& strides = {}) {
  array.shape = spliced(array.shape, first, count, sizes);
  array.strides = spliced(array.strides, first, count, strides);
  return array;
}

}  // namespace

Operand Number::as(DType dtype) const {
  const Type type = value_type(dtype);
  const auto of = [&](const auto& bits) { return Operand::constant(math_dtype(dtype), &bits); };
  if (type == Type::Bool) return of(value != 0.0);
  if (is_integer(type)) return of(whole ? *whole : static_cast<int64_t>(value.real()));
  return is_wide(real_type(type)) ? of(value) : of(std::complex<float>(value));
}

Launcher& Array::launcher() const {
  expect(storage != nullptr, "an operand is on the host");
  return *storage->owner;
}

int64_t Array::count_along(AxisSet axes) const { return product(without_axes(shape, ~axes)); }

bool Array::is_contiguous() const {
  const Dims dense = row_major_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1 && strides[axis] != dense[axis]) return count() == 0;
  }
  return true;
}

Dims Array::strides_without(int64_t axis) const {
  return shape.empty() ? strides : spliced(strides, wrap(axis), 1, {0});
}

View Array::view() const {
  launcher();
  View view = {storage, dtype, offset, strides, offset, offset + 1};
  for (size_t axis = 0; axis < shape.size(); ++axis)
    (strides[axis] < 0 ? view.begin : view.end) += (shape[axis] - 1) * strides[axis];
  if (count() == 0) view.begin = view.end = offset;
  return view;
}

Operand Array::element(size_t rank, DType as) const {
  if (constant) return constant->as(as);
  Operand operand = Operand::element(view(), as);
  operand.view.strides = Dims(rank - shape.size(), 0);
  for (size_t axis = 0; axis < shape.size(); ++axis)
    operand.view.strides.push_back(shape[axis] == 1 ? 0 : strides[axis]);
  return operand;
}

Operand Array::along(size_t rank, size_t axis) const {
  Operand operand = Operand::element(view());
  operand.view.strides = Dims(rank, 0);
  if (rank > 0 && !shape.empty()) operand.view.strides[axis] = strides[0];
  return operand;
}

View Array::spread(AxisSet reduced, size_t rank) const {
  View laid = view();
  laid.strides = {};
  for (size_t axis = 0, next = 0; axis < rank; ++axis) {
    laid.strides.push_back(has_axis(reduced, axis) ? 0 : strides[next]);
    if (shape.size() == rank || !has_axis(reduced, axis)) ++next;
  }
  return laid;
}

Array Array::slice(int64_t axis, int64_t first, int64_t end) const {
  Array part = *this;
  part.offset += first * stride(axis);
  part.shape[wrap(axis)] = std::max<int64_t>(std::min(end, size(axis)) - first, 0);
  return part;
}

Array Array::select(int64_t axis, int64_t index) const {
  return with_axes(slice(axis, index), wrap(axis), 1);
}

Array Array::unsqueeze(int64_t axis) const {
  return with_axes(*this, axis < 0 ? axis + rank() + 1 : axis, 0, {1}, {0});
}

Array Array::move_axis(int64_t from, int64_t to) const {
  return with_axes(with_axes(*this, wrap(from), 1), wrap(to), 0, {size(from)}, {stride(from)});
}

Array Array::unflatten(int64_t axis, int64_t outer, int64_t inner) const {
  return with_axes(*this, wrap(axis), 1, {outer, inner}, {inner * stride(axis), stride(axis)});
}

Array Array::flip(int64_t axis) const {
  return with_axes(slice(axis, size(axis) - 1), wrap(axis), 1, {size(axis)}, {-stride(axis)});
}

Array Array::reshape(const Dims& sizes) const {
  return with_axes(*this, 0, shape.size(), sizes, row_major_strides(sizes));
}

Array Array::as_bits() const {
  Array raw = *this;
  raw.dtype = bits_dtype(size_of(dtype));
  return raw;
}

DType bits_dtype(size_t bytes) {
  return std::array{DType::U8, DType::U16, DType::U32, DType::U64, DType::C128}.at(std::countr_zero(bytes));
}

Array empty(Launcher& launcher, const Dims& shape, DType dtype) {
  std::shared_ptr<Storage> memory = launcher.scratch(product(shape) * size_of(dtype));
  Array array(memory.get(), dtype, 0, shape, row_major_strides(shape));
  array.owner = std::move(memory);
  return array;
}

Array zeros(Launcher& launcher, const Dims& shape, DType dtype) {
  Array array = empty(launcher, shape, dtype);
  fill(array);
  return array;
}

Array contiguous(const Array& array, std::optional<DType> dtype) {
  if (array.is_contiguous() && dtype.value_or(array.dtype) == array.dtype) return array.reshape(array.shape);
  Array dense = empty_like(array, dtype);
  copy(dense, array);
  return dense;
}

Array flatten(const Array& array, int64_t first, int64_t last) {
  if (last < 0) last += array.rank();
  int64_t count = 1, stride = 0;
  for (int64_t axis = last; axis >= first; count *= array.size(axis--)) {
    if (count == 1) stride = array.stride(axis);
    if (array.size(axis) > 1 && array.stride(axis) != count * stride && array.count() > 0)
      return flatten(contiguous(array), first, last);
  }
  return with_axes(array, first, last - first + 1, {count}, {stride});
}

void copy(const Output& to, const Array& from) {
  const bool raw = to.dtype == from.dtype && !from.constant;
  map(to.launcher(), to.shape, {(raw ? to.as_bits() : Array(to)).view()},
      {{}, {(raw ? from.as_bits() : from).element(to.rank())}});
}

void fill(const Output& out, Operand bits) {
  const View view = out.as_bits().view();
  map(out.launcher(), out.shape, {view}, {{}, {{Operand::Kind::Constant, view.dtype, bits.words}}});
}

}  // namespace anygpu::ops
