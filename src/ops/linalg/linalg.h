#pragma once

#include "ops/array.h"

// Factorizations and solvers, over (batch, row, column). They work in place and store their results as LAPACK
// does, and are fastest if columns are contiguous. `info` has an int32 for each matrix, and pivots count
// from 1.
namespace anygpu::ops {

inline Array transposed(const Array& matrices) { return matrices.move_axis(1, 2); }
// A copy, unless the matrices are real.
Array conjugated(const Array& matrices);

struct Triangle {
  Array matrices;
  bool is_upper = false;
  bool is_unit = false;  // the diagonal is taken to be ones
};
inline Triangle transposed(const Triangle& triangle) {
  return {transposed(triangle.matrices), !triangle.is_upper, triangle.is_unit};
}

void solve_triangular(const Output& sides, const Triangle& triangle);
// In the lower triangle. The upper one is left undefined.
void cholesky(const Output& matrices, const Output& info);

void lu_factor(const Output& matrices, const Output& pivots, const Output& info, bool exchanges_rows);
void lu_solve(const Output& sides, const Array& factors, const Array& pivots, bool is_transposed);
// The row that the exchanges bring to each place, or else the place that they take each row to.
Array row_sources(const Array& pivots, int64_t rows);
Array row_destinations(const Array& pivots, int64_t rows);

// Bunch and Kaufman's factorization, in the lower triangle.
void ldl_factor(const Output& matrices, const Output& pivots, const Output& info, bool is_hermitian);
void ldl_solve(const Output& sides, const Array& factors, const Array& pivots, bool is_hermitian);

// The product of I - scale * v * v^H over the columns, each of which starts with an unstored 1 on the
// diagonal.
struct Reflectors {
  Array vectors, scales;
};

void qr_factor(const Output& matrices, const Output& scales);
// Multiplies from the left, by the product or by its adjoint.
void reflect(const Output& matrices, const Reflectors& reflectors, bool is_adjoint = false);
// Replaces the vectors by the leading columns of their product.
void expand_reflectors(const Output& vectors, const Array& scales);

// Ascending, from the lower triangle of `matrices`, which may be `vectors` itself. That may be absent.
void eigh(const Output& values, const Output& vectors, const Output& info, const Array& matrices);
// matrices = left * diag(values) * right. `left` and `right` may be absent, reduced or square.
void svd(const Output& left, const Output& values, const Output& right, const Output& info,
         const Array& matrices);

}  // namespace anygpu::ops
