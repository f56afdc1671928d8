#pragma once

#include "lang/value.h"

namespace anygpu::lang {

using Block = std::function<void()>;

// A mutable value: the only way out of a branch or a loop.
class Variable {
 public:
  explicit Variable(Value initial);
  Variable(Variable&&) = default;
  Variable(const Variable&) = delete;

  Variable& operator=(Value x);
  operator Value() const;

 private:
  Type type_;
  uint32_t first_;
};

// Several Variables that change together.
class Variables {
 public:
  explicit Variables(const Values& initial);

  Variables& operator=(const Values& values);
  operator Values() const { return {variables_.begin(), variables_.end()}; }
  Variable& operator[](size_t i) { return variables_[i]; }

 private:
  std::vector<Variable> variables_;
};

void when(Value condition, const Block& then, const Block& otherwise = {});
// Like select, but only one side runs.
Values branch(Value condition, const std::function<Values()>& then, const std::function<Values()>& otherwise);
Value choose(Value condition, const std::function<Value()>& then, const std::function<Value()>& otherwise);

// The body must call break_unless, outside any branch.
void repeat(const Block& body);
void break_unless(Value condition);
void loop(Value begin, Value end, Value step, const std::function<void(Value)>& body);
inline void loop(Value count, const std::function<void(Value)>& body) { loop(0, count, 1, body); }

// The same loop from 0, which may be written out. Compilers then work out later steps' loads and addresses
// ahead, which takes registers.
void unroll_if(bool unrolls, uint32_t end, uint32_t step, const std::function<void(Value)>& body);

// Word `slot` of the launch's parameters.
Value parameter(uint32_t slot);
Value thread_id();
Value group_id();

}  // namespace anygpu::lang
