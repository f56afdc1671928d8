#pragma once

#include "kernels/walk.h"
#include "lang/group.h"
#include "ops/linalg/linalg.h"
#include "ops/reductions.h"

// What the factorizations share. No launch of theirs has a thread read from memory what another writes.
namespace anygpu::ops {

// One thread works through a block of up to this side. Larger ones are halved, and joined by products.
constexpr int64_t kLeaf = 16;
inline int64_t first_half(int64_t side) { return ceil_div(side / 2, kLeaf) * kLeaf; }

// With so few matrices, a thread for each would leave the GPU idle, so a group takes a block of up to
// `group_side`. That is 0 for many.
int64_t group_side(const Array& matrices);

// A temporary with contiguous columns.
Array empty_matrices(const Array& model, int64_t rows, int64_t columns);
inline Array corner(const Array& matrices, int64_t row, int64_t column) {
  return matrices.slice(1, row).slice(2, column);
}
inline Array leading(const Array& matrices, int64_t rows, int64_t columns) {
  return matrices.slice(1, 0, rows).slice(2, 0, columns);
}
Array diagonal(const Array& matrices);
void set_identity(const Output& matrices);
// Row i of the result is row `sources[i]`.
void permute_rows(const Output& matrices, const Array& sources);

void multiply(const Output& out, const Array& left, const Array& right);
void subtract_product(const Output& out, const Array& left, const Array& right);

// Turns each (batch, row) vector into a reflector that leaves only a real first element of it, stored in
// place of the 1.
void make_reflector(const Output& vectors, const Output& scales);
// Of symmetric tridiagonal matrices with elements below 2^17. `couplings[i]` joins rows i and i + 1.
struct Eigensystem {
  Array values, vectors;
};
Eigensystem solve_tridiagonal(const Array& diagonals, const Array& couplings);

// Inside a kernel whose first axis is the batch: the matrix of the current place. A vector is one column.
template <class Memory>
struct Matrix {
  Matrix(Domain& each, const Array& array)
      : start(each.leading_offset(array, 1)),
        down(each.word(array.stride(1))),
        across(each.word(array.stride(-1))) {
    if constexpr (std::same_as<Memory, Table>) {
      memory = each.table(array);
    } else {
      memory = each.output_table(array);
    }
  }

  Value operator()(Value row, Value column = 0) const { return memory.load(at(row, column)); }
  void store(Value row, Value column, Value x) const { memory.store(at(row, column), x); }
  void exchange_rows(Value first, Value second, Value column) const {
    const Value kept = (*this)(first, column);
    store(first, column, (*this)(second, column));
    store(second, column, kept);
  }
  Value at(Value row, Value column) const { return start + row * down + column * across; }

  Memory memory;
  Input start, down, across;
};
using InputMatrix = Matrix<Table>;
using OutputMatrix = Matrix<OutputTable>;

inline Value as_index(Value stored) { return bitcast(stored, Type::U32); }
inline Value as_stored(Value index) { return bitcast(index, Type::I32); }
// What LAPACK compares pivots by.
inline Value taxicab(Value x) { return is_complex(x.type()) ? abs(real(x)) + abs(imag(x)) : abs(x); }
inline Value largest_part(Value x) { return maximum(abs(real(x)), abs(imag(x))); }
inline Value over_real(Value x, Value divisor) {
  return is_complex(x.type()) ? complex(divide(real(x), divisor), divide(imag(x), divisor))
                              : divide(x, divisor);
}
// A float that holds the exponent of `x`, or 0 if it has none.
inline Value exponent_of(Value x) {
  return convert(select(is_zero(x) || !is_finite(x), 0, decompose(x).exponent), x.type());
}
inline Value times_two_to(Value x, Value exponent) {
  if (is_complex(x.type())) return complex(times_two_to(real(x), exponent), times_two_to(imag(x), exponent));
  return scale(x, convert(exponent, Type::I32));
}
// LAPACK's `info`: the first step that failed, counted from 1.
inline Value first_failure(Value info, Value fails, Value step) {
  return select(info == 0 && fails, as_stored(step + 1), info);
}

}  // namespace anygpu::ops
