#pragma once

#include "kernels/launch.h"

// A kernel's operands: on the host as data, and inside a function under the names that its author gave them.
namespace anygpu::kernels {

struct Operand {
  // A Placeholder gets its value from the skeleton, or has none.
  enum class Kind : uint8_t { Placeholder, Constant, Element, Position, Table, OutputTable, Fault };

  static Operand constant(DType dtype, const void* bytes);
  static Operand word(int64_t number) { return {.kind = Kind::Constant, .words = {to_word(number)}}; }
  // The view's element at the current place, cast to `as`.
  static Operand element(View view, DType as) { return {Kind::Element, as, {}, std::move(view)}; }
  static Operand element(const View& view) { return element(view, view.dtype); }
  // The word offset + sum(place[axis] * strides[axis]).
  static Operand position(Dims strides, int64_t offset = 0) {
    return {.kind = Kind::Position, .view = {.offset = offset, .strides = std::move(strides)}};
  }
  // Lets a function report bad data by writing `code`, a size and a 64-bit index to `status`.
  static Operand fault(View status, uint32_t code) {
    return {Kind::Fault, DType::U32, {code}, std::move(status)};
  }

  // All that a function's code depends on.
  struct Form {
    Kind kind;
    DType as, stored;
  };
  Form form() const { return {kind, as, view.dtype}; }
  bool is_walked() const { return kind == Kind::Element || kind == Kind::Position; }

  Kind kind = Kind::Placeholder;
  DType as = DType::U32;
  std::array<uint32_t, 4> words = {};
  View view;
};

class Loads;

// One call of a function, while it is traced.
struct Arguments {
  struct Argument {
    Value value;
    Bound bound;
  };

  static const Arguments*& current();

  std::vector<Argument> operands;
  Values handed;  // by the skeleton, such as a reducer's results
  Loads* loads = nullptr;
};

// The types below are what a function captures. Each is one byte, its operand's number.
struct Handle {
  bool exists() const { return number != 0; }
  const Arguments::Argument& argument() const { return Arguments::current()->operands.at(number - 1); }

  uint8_t number = 0;
};

// An element, a position or a constant.
struct Input : Handle {
  operator Value() const { return argument().value; }
  Type type() const { return argument().value.type(); }
};

// A view that the function addresses itself, in elements from the view's offset.
struct Table : Handle {
  Value load(Value index) const { return buffer().load(at(index)); }
  Type type() const { return value_type(buffer().dtype); }
  const Buffer& buffer() const { return argument().bound.buffer; }
  Value at(Value index) const { return argument().bound.offset + index; }
};

struct OutputTable : Table {
  void store(Value index, Value x) const { buffer().store(at(index), x); }
  void update(Value i, const std::function<Value(Value)>& change) const { buffer().update(at(i), change); }
  void add(Value index, Value x) const { buffer().add(at(index), x); }
  void raise(Value index, Value x) const { buffer().raise(at(index), x); }
};

// The next synchronisation raises its error, with the index and the size, if `condition` held anywhere.
struct Check : Handle {
  void fail_if(Value condition, Value index = 0, Value size = 0) const;
};

// Up to N handles, or structs of them.
template <class T, size_t N>
struct Few {
  void push_back(const T& item) {
    if (count == N) throw Unsupported("the operation has too many axes and operands");
    items[count++] = item;
  }
  size_t size() const { return count; }
  const T& operator[](size_t i) const { return items[i]; }
  const T* begin() const { return items.data(); }
  const T* end() const { return items.data() + count; }

  uint8_t count = 0;
  std::array<T, N> items = {};
};

struct Operands : SmallVector<Operand, 4> {
  using SmallVector::SmallVector;

  Input add(Operand operand) { return {append(std::move(operand))}; }
  Table table(View view) { return {append({.kind = Operand::Kind::Table, .view = std::move(view)})}; }
  OutputTable output_table(View view) {
    return {{append({.kind = Operand::Kind::OutputTable, .view = std::move(view)})}};
  }
  Check check(Operand fault) { return {append(std::move(fault))}; }

 private:
  Handle append(Operand&& operand);
};

}  // namespace anygpu::kernels
