#include "kernels/expression.h"

#include <cstring>

#include "math/cast.h"

namespace anygpu::kernels {

using Kind = Operand::Kind;

Operand Operand::option(int64_t choice) {
  return {.kind = Kind::Option, .words = {static_cast<uint32_t>(choice)}};
}
Operand Operand::word(int64_t number) {
  return {.kind = Kind::Constant, .words = {static_cast<uint32_t>(number)}};
}
Operand Operand::element(View view, DType as) {
  return {.kind = Kind::Element, .as = as, .view = std::move(view)};
}
Operand Operand::table(View view) { return {.kind = Kind::Table, .view = std::move(view)}; }
Operand Operand::output_table(View view) { return {.kind = Kind::OutputTable, .view = std::move(view)}; }
Operand Operand::fault(View status, uint32_t code) {
  return {.kind = Kind::Fault, .words = {code}, .view = std::move(status)};
}

Operand Operand::position(Dims strides, int64_t offset) {
  return {.kind = Kind::Position, .view = {.offset = offset, .strides = std::move(strides)}};
}

Operand Operand::constant(DType dtype, const void* bytes) {
  Operand operand{.kind = Kind::Constant, .as = dtype};
  std::memcpy(operand.words.data(), bytes, size_of(dtype));
  return operand;
}

void Argument::fail_if(Value condition, Value index, Value size) const {
  when(condition, [&] {
    const Value wide = typed(index, Type::I64);
    table.bound.buffer.store_vector(table.bound.offset,
                                    {value, typed(size, Type::U32), low(wide), high(wide)});
  });
}

Values Function::pass_on(Arguments& arguments) {
  Values values;
  while (!arguments.done()) values.push_back(arguments.next());
  return values;
}

StreamRange bind_outputs(Launch& launch, const Views& outputs, Streams& streams) {
  const StreamRange range = {streams.size(), launch.specialize(outputs.size())};
  for (const View& output : outputs) streams.push_back({&output, launch.bind(output, true)});
  return range;
}

BoundOperands::BoundOperands(Launch& launch, const Operands& operands, Streams& streams)
    : operands_(operands), range_{streams.size(), 0} {
  launch.specialize(operands.size());
  for (const Operand& operand : operands) {
    launch.specialize(static_cast<int>(operand.kind) << 8 | static_cast<int>(operand.as));
    Place& place = places_.push_back({});
    if (operand.kind == Kind::Option) launch.specialize(operand.words[0]);
    if (operand.kind == Kind::Position) place.bound.offset = launch.param(operand.view.offset);
    if (operand.view.storage != nullptr)
      place.bound = launch.bind(operand.view, operand.kind >= Kind::OutputTable);
    if (operand.kind == Kind::Constant || operand.kind == Kind::Fault) {
      place.words = launch.param(operand.words[0]);
      for (uint32_t i = 1; i < size_of(operand.as) / 4; ++i) launch.param(operand.words[i]);
    }
    if (operand.is_walked()) streams.push_back({&operand.view, place.bound});
  }
  range_.count = streams.size() - range_.first;
}

Arguments BoundOperands::arguments(const Values& walked, const Values& extra) const {
  std::vector<Argument> all;
  auto next_walked = walked.begin();
  for (const Operand& operand : operands_) {
    const Place& place = places_[all.size()];
    Value value;
    if (operand.is_walked() && !walked.empty()) {
      value = *next_walked++;
      if (operand.view.dtype != operand.as) value = round_to(operand.as, math::cast(value, operand.as));
    } else if (operand.kind == Kind::Constant || operand.kind == Kind::Fault) {
      Values words;
      for (uint32_t i = 0; i * 4 < size_of(operand.as); ++i) words.push_back(parameter(place.words.slot + i));
      value = decode(operand.as, words);
    }
    all.push_back({value, {place.bound}, static_cast<int>(operand.words[0])});
  }
  for (const Value value : extra) all.push_back({.value = value});
  return Arguments(std::move(all));
}

}  // namespace anygpu::kernels
