#pragma once

#include "lang/ir.h"

// Each pass gives a new program, and has a file of its own.
namespace anygpu::lang {

// Computes integer and logical operations on constants, and skips those that change nothing, such as `x + 0`.
// Float arithmetic is left to the GPU, which may round or flush in its own way.
Program fold_constants(const Program& program);

// Reuses a value that was computed before in the same block or one around it, and a variable's value until
// the next branch or loop.
Program share_subexpressions(const Program& program);

// Drops the values and variables that reach no memory and decide no branch.
Program remove_dead_code(const Program& program);

// The three above. The answers stay the same to the bit.
inline Program optimized(const Program& program) {
  return remove_dead_code(share_subexpressions(fold_constants(program)));
}

// Goes word by word through a buffer that is accessed in several sizes, and through a shared array whose
// components are written. WGSL gives an array one type, and a write to a component may write the whole
// vector.
Program split_vectors(const Program& program);

// Makes float32 results Opaque, for compilers that may reassociate: they would undo compensated sums.
Program hide_floats(const Program& program);

// For tests. Takes the liberties with float32 that WGSL and Metal compilers may: it reassociates wherever a
// value is not Opaque, and gives comparisons with NaN the other answer. No Opaque node remains.
Program assume_fast_math(const Program& program);

}  // namespace anygpu::lang
