#pragma once

#include "lang/value.h"

// 64-bit integers as pairs of words, for targets without kInt64.
namespace anygpu::lang::int64 {

Value binary(Op op, Value a, Value b);
Value compare(Op op, Value a, Value b);
Value shift(Op op, Value x, Value count);
Value to_float(Value x, Type type);
Value from_float(Value x, Type type);

}  // namespace anygpu::lang::int64
