#pragma once

#include "lang/dtype.h"

namespace anygpu::math {

// The CPU's conversion. Floats that no integer of the type holds become its lowest value, as on x86.
lang::Value cast(lang::Value x, lang::Type type);
// The same, towards a dtype. The result still needs round_to, or a store.
lang::Value cast(lang::Value x, lang::DType dtype);

// `function` in double precision, where the GPU has it: for formulas that magnify their own rounding errors.
lang::Value in_double(lang::Value (*function)(lang::Value, lang::Value), lang::Value a, lang::Value b);

}  // namespace anygpu::math
