#pragma once

#include "lang/dtype.h"
#include "lang/group.h"

// Cooperative matrices: small 16-bit matrices, of the target's sizes, that a whole subgroup multiplies at
// once. They are Values of the matrix types. A SumMatrix holds float32, starts as constant(SumMatrix, 0), and
// `*` multiplies two of them element by element.
namespace anygpu::lang {

bool has_matrices(const Target& target, DType dtype);
// Sets the dtype of the kernel's factors.
void use_matrices(DType dtype);
Value subgroup_id();

// A matrix's bits in shared memory: from entry `index`, with `pitch` entries between rows (or between
// columns).
struct MatrixPlace {
  const Shared& memory;
  Value index;
  uint32_t pitch;
  bool by_columns = false;
};

Value load_matrix(Type type, const MatrixPlace& place);
void store_matrix(const MatrixPlace& place, Value sums);
Value multiply_add(Value left, Value right, Value sums);

}  // namespace anygpu::lang
