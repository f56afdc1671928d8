#include "ops/domain.h"

namespace anygpu::ops {

const Array& Domain::held(const Array& array) {
  if (array.owner) temporaries_.push_back(array.owner);
  return array;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

Input Domain::position(Dims strides, int64_t offset) {
  int64_t last = offset;
  for (size_t axis = 0; axis < std::min(shape.size(), strides.size()); ++axis)
    last += (shape[axis] - 1) * strides[axis];
  expect(last <= UINT32_MAX || product(shape) == 0, "a position does not fit in 32 bits");
  return add(Operand::position(std::move(strides), offset));
}

Input Domain::coordinate(size_t axis, int64_t offset) {
  Dims strides(shape.size(), 0);
  if (!shape.empty()) strides[axis] = 1;
  return position(strides, offset);
}

Input Domain::leading_offset(const Array& array, size_t axes) {
  Dims strides(shape.size(), 0);
  std::copy_n(array.strides.begin(), axes, strides.begin());
  return position(strides);
}

void Domain::map(Arrays outputs, const Function& function) const {
  Views views;
  for (const Array& output : outputs) {
    if (output.exists()) views.push_back(output.view());
  }
  kernels::map(launcher, shape, views, with(function));
}

void Domain::reduce(AxisSet axes, Arrays outputs, const Function& function, Reducer reducer,
                    const Expression& finish) const {
  Reduction reduction = {shape, axes, with(function), reducer, finish, {}};
  for (const Array& output : outputs) {
    if (output.exists()) reduction.outputs.push_back(output.spread(axes, shape.size()));
  }
  kernels::reduce(launcher, reduction);
}

size_t Rows::index_of(Input result) const {
  return std::ranges::find(results_, result.number, &Input::number) - results_.begin();
}

void Rows::keep(Input result, const Array& out) {
  if (out.exists())
    program_.statistics.push_back({index_of(result), out.spread(program_.axes, shape.size())});
}

void Rows::run(Arrays outputs, const Function& function, std::initializer_list<Input> unread) {
  program_.operands = std::move(operands);
  program_.element = function;
  for (const Array& output : outputs) program_.outputs.push_back(output.view());
  for (const Input result : unread) program_.unread |= 1U << index_of(result);
  run_rows(launcher, program_);
}

}  // namespace anygpu::ops
