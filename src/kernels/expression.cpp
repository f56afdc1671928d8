#include "kernels/expression.h"

#include "math/bits.h"

namespace anygpu::kernels {

using Kind = Operand::Kind;

Operand Operand::constant(DType dtype, const void* bytes) {
  Operand operand{.kind = Kind::Constant, .as = dtype};
  std::memcpy(operand.words.data(), bytes, size_of(dtype));
  return operand;
}

Handle Operands::append(Operand&& operand) {
  if (size() == UINT8_MAX) throw Unsupported("the operation has too many axes and operands");
  push_back(std::move(operand));
  return {static_cast<uint8_t>(size())};
}

const Arguments*& Arguments::current() {
  static thread_local const Arguments* arguments = nullptr;
  return arguments;
}

void Check::fail_if(Value condition, Value index, Value size) const {
  const auto& [code, status] = argument();
  when(condition, [&] {
    const Value wide = typed(index, Type::I64);
    status.buffer.store_vector(status.offset, {code, typed(size, Type::U32), low(wide), high(wide)});
  });
}

void Captures::keep(const void* bytes, size_t count) {
  const auto* first = static_cast<const char*>(bytes);
  while (count > 0 && first[count - 1] == 0) --count;
  for (size_t i = 0; i < count; i += 8)
    std::memcpy(&words_.push_back(0), first + i, std::min<size_t>(8, count - i));
}

Values Function::call(const Arguments& arguments) const {
  const auto restore = [outer = Arguments::current()](const Arguments*) { Arguments::current() = outer; };
  const std::unique_ptr<const Arguments, decltype(restore)> scope(Arguments::current() = &arguments, restore);
  if (composite_ != nullptr) return composite_->call(arguments);
  Values given = arguments.handed;
  for (size_t i = 0; arguments.handed.empty() && i < arguments.operands.size(); ++i)
    given.push_back(arguments.operands[i].value);
  return caller_ != nullptr ? caller_(*this, given) : given;
}

void Function::identify(Signature& signature) const {
  signature.add(composite_ != nullptr ? UINTPTR_MAX : reinterpret_cast<uintptr_t>(address_));
  composite_ != nullptr ? composite_->identify(signature) : captures_.identify(signature);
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
    launch.specialize(operand.form());
    Place& place = places_.push_back({});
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

Arguments BoundOperands::arguments(const Values& walked, const Values& handed, const Values& results) const {
  std::vector<Arguments::Argument> all;
  auto next_walked = walked.begin(), next_result = results.begin();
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
    } else if (operand.kind == Kind::Placeholder && next_result != results.end()) {
      value = *next_result++;
    }
    all.push_back({value, place.bound});
  }
  return {std::move(all), handed};
}

Operand Launcher::fault(const std::string&, bool) {
  throw std::logic_error("a skeleton has no faults of its own");
}

}  // namespace anygpu::kernels
