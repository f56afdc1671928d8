#include "lang/control.h"

#include "lang/trace.h"

namespace anygpu::lang {

Variable::Variable(Value initial) : type_(initial.type()), first_(program().variables.size()) {
  for (const Type type : part_types(type_)) program().variables.push_back(type);
  *this = initial;
}

Variable& Variable::operator=(Value x) {
  uint32_t variable = first_;
  for (const Value part : parts(typed(x, type_))) {
    emit({.op = Op::Write, .args = {part.node()}, .literal = variable++});
  }
  return *this;
}

Variable::operator Value() const {
  Values read;
  for (const Type type : part_types(type_)) {
    read.emplace_back(type, emit({.op = Op::Read, .type = type, .literal = first_ + read.size()}));
  }
  return from_parts(type_, read);
}

Variables::Variables(const Values& initial) {
  for (const Value x : initial) variables_.emplace_back(x);
}

Variables& Variables::operator=(const Values& values) {
  for (size_t i = 0; i < variables_.size(); ++i) variables_[i] = values.at(i);
  return *this;
}

void when(Value condition, const Block& then, const Block& otherwise) {
  emit(Op::If, Type::Void, typed(condition, Type::Bool).node());
  then();
  emit(Op::Else, Type::Void);
  if (otherwise) otherwise();
  emit(Op::EndIf, Type::Void);
}

Values branch(Value condition, const std::function<Values()>& then,
              const std::function<Values()>& otherwise) {
  std::optional<Variables> result;
  when(condition, [&] { result.emplace(then()); }, [&] { result.value() = otherwise(); });
  return result.value();
}

Value choose(Value condition, const std::function<Value()>& then, const std::function<Value()>& otherwise) {
  return branch(condition, [&] { return Values{then()}; }, [&] { return Values{otherwise()}; })[0];
}

void repeat(const Block& body) {
  emit(Op::Loop, Type::Void);
  body();
  emit(Op::EndLoop, Type::Void);
}

void break_unless(Value condition) { emit(Op::BreakUnless, Type::Void, condition.node()); }

void loop(Value begin, Value end, Value step, const std::function<void(Value)>& body) {
  Variable index(typed(begin, end.is_literal() ? Type::U32 : end.type()));
  repeat([&] {
    break_unless(index < end);
    body(index);
    index = index + step;
  });
}

void unroll_if(bool unrolls, uint32_t end, uint32_t step, const std::function<void(Value)>& body) {
  if (!unrolls) return loop(0, end, step, body);
  for (uint32_t first = 0; first < end; first += step) body(u32(first));
}

Value parameter(uint32_t slot) {
  return {Type::U32, emit({.op = Op::Parameter, .type = Type::U32, .literal = slot})};
}
Value thread_id() { return {Type::U32, emit(Op::ThreadId, Type::U32)}; }
Value group_id() { return {Type::U32, emit(Op::GroupId, Type::U32)}; }

}  // namespace anygpu::lang
