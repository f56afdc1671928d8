#pragma once

#include "lang/dtype.h"

// Triton's IR, after calls have been inlined and jumps have become nested branches.
namespace anygpu::triton {

using namespace lang;

// Every axis of a tile is a power of two long, so its elements' row-major index is a string of bits, and
// each axis is a range of them. A scalar has no axes.
struct TileType {
  uint32_t bits() const { return std::accumulate(axes.begin(), axes.end(), 0U); }
  uint32_t first_bit(size_t axis) const { return std::accumulate(axes.begin() + axis + 1, axes.end(), 0U); }

  std::vector<uint32_t> axes;  // the logarithm of each one's length
  DType dtype = DType::I32;    // of an element, or of what it points to. Integers have no sign.
  bool is_pointer = false;
};

constexpr bool is_floating(DType dtype) { return is_float(value_type(dtype)); }

using Id = uint32_t;  // of a value
using Ids = std::vector<Id>;
struct Operation;

struct Region {
  Ids arguments;
  std::vector<Operation> operations;
  Ids results;  // those of a `while` loop's test start with its condition
};

struct Operation {
  // The first word after the name, such as a comparison's predicate.
  std::string_view keyword() const;
  // What follows "`attribute` = ", or nothing.
  std::string_view attribute(std::string_view attribute) const;
  int64_t number(std::string_view attribute) const;
  std::vector<uint32_t> numbers(std::string_view attribute) const;
  // The first text in quotes.
  std::string quoted() const;

  std::string name;
  std::string text;   // the rest of its line
  std::string place;  // "file:line"
  Ids operands, results;
  std::vector<Region> regions;
};

struct Module {
  const TileType& type_of(const Operation& op) const { return types[op.results.at(0)]; }
  // "file:line: the Triton kernel `name`", to begin a message.
  std::string describe(const Operation& op) const;

  std::string name;
  std::vector<TileType> types;      // by Id
  std::map<Id, uint32_t> divisors;  // that Triton has seen of the arguments; of a pointer in bytes
  Region body;
};

Module parse(std::string_view text);

// Calls `visit` for each operation, also those in nested regions.
void walk(const Region& region, const std::function<void(const Operation&)>& visit);

// The value of an `arith.constant`. `bits` is set for integers, and for floats that are written as bits.
struct Literal {
  bool is_zero() const { return bits ? *bits == 0 : std::bit_cast<uint64_t>(number) == 0; }

  std::optional<uint64_t> bits;
  double number = 0;
};
Literal literal_of(const Operation& constant);

}  // namespace anygpu::triton
