#include "torch/ops/lookup.h"

#include <ATen/Context.h>

#include "kernels/map.h"
#include "math/bits.h"

namespace anygpu::backend {
namespace {

// Takes the operands that Lookup::operands adds, and calls `access` with the offset if it is in range.
void locate_checked(Arguments& arguments, const std::function<void(Value)>& access) {
  const Argument& fault = arguments.next();
  Value offset = arguments.next(), valid = constant(Type::Bool, 1);
  while (!arguments.done()) {
    Value index = convert(arguments.next(), Type::I64);
    const Value size = convert(arguments.next(), Type::I64), stride = arguments.next();
    if (arguments.next().option != 0) index = select(index < 0, index + size, index);
    valid = valid && index >= 0 && index < size;
    offset = offset + low(index) * stride;
  }
  when(valid, [&] { access(offset); });
  fault.fail_if(!valid);
}

Value gather_one(Arguments& arguments) {
  const Table& table = arguments.next().table;
  Variable found(constant(table.type(), 0));
  locate_checked(arguments, [&](Value offset) { found = table.load(offset); });
  return found;
}

void scatter_one(Arguments& arguments) {
  using enum Lookup::Combine;
  const Table& table = arguments.next().table;
  const Value x = arguments.next();
  const auto combine = static_cast<Lookup::Combine>(arguments.next().option);
  locate_checked(arguments, [&](Value offset) {
    if (combine == Assign) return table.store(offset, x);
    table.update(offset, [&](Value old) {
      if (combine == Add || combine == Multiply) return combine == Add ? old + x : old * x;
      return combine == Max ? math::maximum(old, x) : math::minimum(old, x);
    });
  });
}

}  // namespace

Lookup::Lookup(const char* op, Tensor table, Dims shape, Dims strides)
    : op_(op), table_(std::move(table)), shape_(std::move(shape)), strides_(std::move(strides)) {}

Lookup& Lookup::by(const Operand& index, int64_t size, int64_t stride, bool wraps) {
  for (const Operand& operand :
       {index, Operand::word(size), Operand::word(stride), Operand::option(wraps ? 1 : 0)})
    indices_.push_back(operand);
  return *this;
}

Operands Lookup::operands(Operands first) const {
  first.push_back(queue_of(table_).fault(std::string(op_) + ": an index is out of bounds", true));
  first.push_back(Operand::position(strides_));
  for (const Operand& operand : indices_) first.push_back(operand);
  return first;
}

void Lookup::gather(const View& output) const {
  map(queue_of(table_), shape_, {output}, {gather_one, operands({Operand::table(view_of(table_))})});
}

void Lookup::scatter(const Operand& values, Combine combine) const {
  // Threads that meet at one element do so in any order.
  expect(!at::globalContext().deterministicAlgorithms());
  map(queue_of(table_), shape_, {},
      {scatter_one, operands({Operand::output_table(output_of(table_)), values,
                              Operand::option(static_cast<int>(combine))})});
}

Operand along_axis(const Tensor& vector, size_t rank, size_t axis) {
  View view = view_of(vector);
  view.strides = Dims(rank, 0);
  if (rank > 0 && vector.dim() > 0) view.strides[axis] = vector.stride(0);
  return Operand::element(view);
}

Dims strides_without(const Tensor& tensor, int64_t axis) {
  Dims strides = to_dims(tensor.strides());
  if (!strides.empty()) strides[axis] = 0;
  return strides;
}

}  // namespace anygpu::backend
