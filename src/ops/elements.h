#pragma once

#include "ops/array.h"

// Operators that make elements from their places, or move them to places known in advance.
namespace anygpu::ops {

// These count in row-major order. Their operands are constants of the dtype to count in.
void arange(const Output& out, const Operand& start, const Operand& step);
void linspace(const Output& out, const Operand& start, const Operand& end, const Operand& step);
void eye(const Output& out);
// Keeps the elements on one side of a diagonal.
void triangle(const Output& out, const Array& input, int64_t diagonal, bool upper);
// The parts lie one after another along `axis` of `out`.
void concatenate(const Output& out, const std::vector<Array>& parts, int64_t axis);
// A copy that resolves lazy flags.
void copy(const Output& to, const Array& from, bool conjugates, bool negates);
void masked_fill(const Output& out, const Array& mask, const Operand& value);
// Unless the one element of `condition` is true, the next synchronisation raises `message`.
void assert_true(const Array& condition, const std::string& message);

}  // namespace anygpu::ops
