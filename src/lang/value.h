#pragma once

#include "lang/ir.h"

namespace anygpu::lang {

// A number in the kernel being traced. Complex numbers and emulated 64-bit integers are two nodes.
// A C++ number converts to an untyped literal, which takes the type of the operand it meets.
class Value {
 public:
  Value() = default;
  Value(Type type, NodeId first, NodeId second = kNoNode) : type_(type), nodes_{first, second} {}
  Value(double literal) : literal_(literal) {}
  template <std::integral T>
  Value(T literal) : literal_(static_cast<double>(literal)) {}

  Type type() const { return type_; }
  NodeId node(int part = 0) const { return nodes_[part]; }
  bool is_literal() const { return type_ == Type::Void; }
  double literal() const { return literal_; }

 private:
  Type type_ = Type::Void;
  std::array<NodeId, 2> nodes_ = {kNoNode, kNoNode};
  double literal_ = 0;
};

using Values = std::vector<Value>;

Value constant(Type type, double number);
Value from_bits(Type type, uint64_t bits);
inline Value u32(uint64_t number) { return from_bits(Type::U32, static_cast<uint32_t>(number)); }
inline Value like(Value model, double number) { return constant(model.type(), number); }
// `x` itself, or a constant if it is a literal.
Value typed(Value x, Type type);
void unify(Value& a, Value& b);  // gives a literal the other's type

// The machine scalars that make up a value, and back.
std::vector<Type> part_types(Type type);
Values parts(Value x);
Value from_parts(Type type, const Values& parts);

Value complex(Value real, Value imag);
Value real(Value z);
Value imag(Value z);

// A 64-bit integer or float, as two words.
Value join(Type type, Value low, Value high);
Value low(Value x);
Value high(Value x);

// The GPU's own conversion, undefined for floats out of range. math::cast has the CPU's.
Value convert(Value x, Type type);
Value bitcast(Value x, Type type);

// On Bool, + is `or` and * is `and`. Integers wrap. No float operation is contracted with another.
Value operator+(Value a, Value b);
Value operator-(Value a, Value b);
Value operator*(Value a, Value b);
Value operator-(Value x);
// Integers truncate, and need b != 0. Floats may be 2.5 ulp off: see math::divide.
Value operator/(Value a, Value b);
Value operator%(Value a, Value b);
Value mul_high(Value a, Value b);
// Rounds once where the target has kFma.
Value fma(Value a, Value b, Value c);

Value operator&(Value a, Value b);
Value operator|(Value a, Value b);
Value operator^(Value a, Value b);
Value operator~(Value x);
// The count must be below the width.
Value operator<<(Value x, Value count);
Value operator>>(Value x, Value count);
inline Value operator&&(Value a, Value b) { return a & b; }
inline Value operator||(Value a, Value b) { return a | b; }
inline Value operator!(Value x) { return ~x; }

// On floats these are the GPU's, which may mistreat NaN and subnormals. math/bits.h has the exact ones.
Value operator==(Value a, Value b);
Value operator<(Value a, Value b);
Value operator<=(Value a, Value b);
inline Value operator!=(Value a, Value b) { return !(a == b); }
inline Value operator>(Value a, Value b) { return b < a; }
inline Value operator>=(Value a, Value b) { return b <= a; }
Value min(Value a, Value b);
Value max(Value a, Value b);
Value select(Value condition, Value a, Value b);

Value native_floor(Value x);
Value native_trunc(Value x);
Value native_round(Value x);
Value native_rsqrt(Value x);
Value native_exp2(Value x);

}  // namespace anygpu::lang
