#pragma once

#include "lang/target.h"

namespace anygpu::lang {

// Complex types exist only while tracing: a node is always one machine scalar, or a vector of them in memory.
// clang-format off
enum class Type : uint8_t { Void, Bool, I32, U32, I64, U64, F32, F64, C64, C128, LeftMatrix, RightMatrix, SumMatrix };
// clang-format on

constexpr bool is_float(Type type) { return type == Type::F32 || type == Type::F64; }
constexpr bool is_complex(Type type) { return type == Type::C64 || type == Type::C128; }
constexpr bool is_matrix(Type type) { return type >= Type::LeftMatrix; }
constexpr bool is_signed(Type type) { return type == Type::I32 || type == Type::I64; }
constexpr bool is_long(Type type) { return type == Type::I64 || type == Type::U64; }
constexpr bool is_integer(Type type) { return is_long(type) || type == Type::I32 || type == Type::U32; }
constexpr bool is_wide(Type type) { return is_long(type) || type == Type::F64; }
constexpr Type real_type(Type type) {
  return is_complex(type) ? (type == Type::C64 ? Type::F32 : Type::F64) : type;
}
constexpr Type signed_type(Type type) { return is_wide(type) ? Type::I64 : Type::I32; }
constexpr Type unsigned_type(Type type) { return is_wide(type) ? Type::U64 : Type::U32; }
constexpr uint32_t size_of(Type type) {
  return (is_wide(real_type(type)) ? 8 : 4) * (is_complex(type) ? 2 : 1);
}
constexpr uint64_t all_bits(Type type) {
  return type == Type::Bool ? 1 : is_wide(type) ? UINT64_MAX : UINT32_MAX;
}

// clang-format off
enum class Op : uint8_t {
  // `literal` holds the bits, or the parameter's slot.
  Constant, Parameter, ThreadId, GroupId, SubgroupSize, SubgroupId,
  // Integer Div and Rem are unsigned. Shr is arithmetic on signed types.
  Add, Sub, Mul, MulHigh, Div, Rem, Fma, Min, Max, Floor, Trunc, RoundEven, InverseSqrt, Exp2,
  // Of two words, each a pair of 16-bit floats, added to a float32.
  DotHalves, DotBfloats,
  And, Or, Xor, Not, Shl, Shr, Equal, Less, LessEqual, Select,
  // Join, Low and High move between a 64-bit value and its words. FromHalf takes the low 16 bits of a word,
  // and the next two make a word of two floats.
  Convert, Bitcast, Join, Low, High, FromHalf, ToHalves, ToBfloats,
  // Its float, in a form that a compiler cannot see through.
  Opaque,
  // Of component `literal` of a vector or a matrix. A 16-bit matrix takes a word, as two components.
  Vector, Insert, Extract,
  // `literal` names the binding. The index counts units of `bytes`.
  Load, Store, AtomicAnd, AtomicOr, AtomicAdd, AtomicMax, CompareExchange,
  // `literal` names the shared array or the variable.
  SharedLoad, SharedStore, SharedAdd, Read, Write,
  // Of the shared array `literal`, with the arguments (index, pitch, whether by columns, matrix to store).
  MatrixLoad, MatrixStore, MatrixMultiplyAdd,
  If, Else, EndIf, Loop, BreakUnless, EndLoop, Barrier, SubgroupBarrier, Shuffle, SubgroupAny,
};
// clang-format on

// Its value depends on its arguments and the thread alone.
constexpr bool is_pure(Op op) { return op <= Op::Extract || op == Op::MatrixMultiplyAdd; }
constexpr bool accesses_buffer(Op op) { return op >= Op::Load && op <= Op::CompareExchange; }
// It matters even if nothing uses its value.
constexpr bool has_effect(Op op) {
  return !is_pure(op) && op != Op::Load && op != Op::SharedLoad && op != Op::Read && op != Op::MatrixLoad &&
         op != Op::Shuffle && op != Op::SubgroupAny;
}
constexpr bool opens_block(Op op) { return op == Op::If || op == Op::Else || op == Op::Loop; }
constexpr bool closes_block(Op op) { return op == Op::Else || op == Op::EndIf || op == Op::EndLoop; }

using NodeId = int32_t;
constexpr NodeId kNoNode = 0;  // every program starts with a placeholder

struct Node {
  Op op = Op::Constant;
  Type type = Type::Void;
  std::array<NodeId, 4> args = {};
  uint64_t literal = 0;
  uint8_t width = 1;
  uint8_t bytes = 4;

  auto operator<=>(const Node&) const = default;
};

struct SharedArray {
  Type type;
  uint32_t count;
  uint32_t width;

  bool operator==(const SharedArray&) const = default;
};

// A traced kernel. A binding is the slot of the two parameters that hold a buffer's address.
struct Program {
  uint32_t group_size = 1;
  uint32_t parameters = 0;
  uint32_t matrices = 0;       // the one Feature that its cooperative matrices need, if it has any
  bool has_subgroups = false;  // it needs them full, and numbers its threads by them
  std::vector<Node> nodes = {Node{}};
  std::vector<Type> variables;
  std::vector<SharedArray> shared;

  bool operator==(const Program&) const = default;
};

}  // namespace anygpu::lang
