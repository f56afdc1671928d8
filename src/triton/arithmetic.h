#pragma once

#include "triton/ir.h"

// Operations on single elements.
namespace anygpu::triton {

// In a register, a narrow integer is extended by its sign, and a narrow float is its bits, so that it moves
// between memories with no conversion. A pointer is an I64: see Memory.
Type register_type(const TileType& type);
// The number that such a register holds, and the register for a number, rounded or wrapped.
Value number_in(DType dtype, Value x);
Value to_register(DType dtype, Value number);
// Between a register and the words of its element in memory.
Value from_memory(DType dtype, const Values& words);
Values to_memory(DType dtype, Value x);
Value unsigned_in(DType dtype, Value x);
Value constant_of(DType dtype, const Literal& literal);

// From the operands' registers to the result's.
using Formula = std::function<Value(const Values&)>;

bool is_elementwise(const Operation& op);
// Empty if the operation is not covered.
Formula formula_of(const Module& module, const Operation& op);

// From numbers to a number: a function of NVIDIA's libdevice by its plain name, such as "tanh". Empty if
// there is none.
Formula library_function(std::string_view name);

// As quick and as exact as Triton's own on CUDA: within a few ulp for float32, and without subnormals.
Value quick_exp2(Value x);
Value quick_exp(Value x);
Value quick_divide(Value a, Value b);
// A NaN loses.
Value max_number(Value a, Value b);
Value min_number(Value a, Value b);

}  // namespace anygpu::triton
