#include "ops/linalg/matrices.h"

// Eigenvalues of Hermitian matrices, and singular values. Reflectors reduce both to a tridiagonal problem.
namespace anygpu::ops {
namespace {

constexpr const char* kTooLarge = "the matrix is too large for one thread to pass over its eigenvalues";

// Matrices scaled by a power of two, so that their largest part is near 1. One that is not finite becomes
// zero.
struct Normalized {
  Normalized(const Array& original, bool is_hermitian)
      : matrices(empty_matrices(original, original.size(1), original.size(2))),
        largest(empty(original.launcher(), {original.size(0), 1}, real_math_dtype(original.dtype))) {
    const auto reader = [&](Domain& each) {
      return
          [x = each.element(original), mirror = each.element(is_hermitian ? transposed(original) : original),
           i = each.coordinate(1), j = each.coordinate(2), is_hermitian]() -> Value {
            if (!is_hermitian) return x;
            return select(i == j, convert(real(x), x.type()), select(j < i, x, conj(mirror)));
          };
    };
    Domain all(original), each(original);
    all.reduce(only_axis(1) | only_axis(2), {largest.unsqueeze(2)},
               [read = reader(all)] { return largest_part(read()); }, {Fold::Max, largest.type()});
    each.map({matrices}, [read = reader(each), top = each.element(largest.unsqueeze(2))] {
      return select(is_finite(top), times_two_to(read(), -exponent_of(top)), 0);
    });
  }

  // Singular values come negated.
  void restore_values(const Output& out, const Array& values, bool are_singular) const {
    Domain each(out);
    each.map({out}, [x = each.element(values), top = each.element(largest), are_singular] {
      const Value value = are_singular ? select(sign_bit(x), -Value(x), 0) : x;
      return select(is_finite(top), times_two_to(value, exponent_of(top)), nan_like(top));
    });
  }

  // Any vectors would suit a zero matrix, but they decide its norms' subgradients. LAPACK's are the identity.
  void restore_vectors(const Output& vectors) const {
    Domain each(vectors);
    each.map({vectors}, [x = each.element(vectors), top = each.element(largest.unsqueeze(2)),
                         i = each.coordinate(1), j = each.coordinate(2)] {
      return select(is_finite(top), select(is_zero(top), convert(i == j, x.type()), x),
                    convert(nan_like(top), x.type()));
    });
  }

  void report(const Output& info, int64_t if_nan, int64_t if_infinite) const {
    Domain each(info);
    each.map({info}, [top = each.element(largest.select(1, 0)), nan = each.number(if_nan, DType::I32),
                      infinite = each.number(if_infinite, DType::I32)] {
      return select(is_nan(top), nan, select(is_inf(top), infinite, 0));
    });
  }

  Array matrices, largest;
};

Array empty_scales(const Array& matrices, int64_t count) {
  return empty_matrices(matrices, count, 1).select(2, 0);
}

Array real_parts(const Array& array) { return contiguous(array, real_math_dtype(array.dtype)); }

// H^H A H is A - v w^H - w v^H. Both triangles are updated, and stay exact mirrors.
void reflect_both_sides(const Array& matrices, const Array& vector, const Array& scale) {
  const Array w = empty_like(vector);
  const auto unit_at = [](Domain& each, const Array& laid, size_t axis) {
    return [stored = each.element(laid), i = each.coordinate(axis)] { return select(i == 0, 1, stored); };
  };
  Domain all(matrices);
  all.reduce(only_axis(1), {w},
             [a = all.element(matrices), v = unit_at(all, vector.unsqueeze(2), 1)] { return conj(a) * v(); },
             {Fold::Sum, matrices.type()});
  // Every column finds the same dot product, which is cheaper than a launch for it.
  Rows column(matrices, only_axis(1));
  const Input a = column.element(matrices), down = column.element(w.unsqueeze(2)),
              across = column.element(w.unsqueeze(1)), tau = column.element(scale.unsqueeze(2));
  const auto v_down = unit_at(column, vector.unsqueeze(2), 1),
             v_across = unit_at(column, vector.unsqueeze(1), 2);
  const auto [dot] = column.fold<1>([=] { return conj(down) * v_down(); }, {Fold::Sum, matrices.type()});
  column.run({matrices}, [=] {
    const auto corrected = [&](Value image, Value v) {
      return tau * fma(conj(tau) * real(dot) * -0.5, v, image);
    };
    return a -
           (v_down() * conj(corrected(across, v_across())) + corrected(down, v_down()) * conj(v_across()));
  });
}

// Sets the leading block of an identity, and then reflects.
void embed(const Array& out, const Array& block, const Reflectors& reflectors, int64_t first_row = 0) {
  set_identity(out);
  copy(leading(out, block.size(1), block.size(2)), block);
  reflect(out.slice(1, first_row), reflectors);
}

// The Golub-Kahan matrix has the eigenvalue -value, with a vector that interleaves right and -left. Those of
// tiny values mix with those of +value, so the two sets are made orthonormal, largest first. That moves each
// by no more than a rounding error over its value. The result has right and left on a second axis.
Array split_vectors(const Array& interleaved) {
  const int64_t batch = interleaved.size(0), side = interleaved.size(2);
  const Array both = transposed(empty(interleaved.launcher(), {2 * batch, side, side}, interleaved.dtype)),
              scales = empty_scales(both, side), vectors = empty_matrices(both, side, side);
  copy(both.unflatten(0, batch, 2), interleaved.unflatten(1, side, 2).move_axis(2, 1));
  qr_factor(both, scales);
  Domain each(vectors);
  each.map({vectors}, [r = each.element(diagonal(both).unsqueeze(1)), i = each.coordinate(1),
                       j = each.coordinate(2), which = each.coordinate(0)] {
    return select(i == j, negate_if((which & 1) != 0, copysign(1, r)), 0);
  });
  reflect(vectors, {both, scales});
  return vectors.unflatten(0, batch, 2);
}

// Returns the negated singular values of matrices that are not wide, and overwrites those. `right` is
// transposed.
Array through_bidiagonal(const Array& left, const Array& right, const Array& matrices) {
  const int64_t side = matrices.size(2);
  const Array across = transposed(matrices).slice(1, 1);
  const Reflectors of_columns = {matrices, empty_scales(matrices, side)},
                   of_rows = {across.slice(2, 0, side - 1), empty_scales(matrices, side - 1)};
  const auto clear = [](const Array& part, const Array& scales, int64_t step) {
    const Array rest = corner(part, step, step);
    make_reflector(rest.select(2, 0), scales.select(1, step));
    reflect(rest.slice(2, 1), {rest.slice(2, 0, 1), scales.slice(1, step, step + 1)}, true);
  };
  for (int64_t step = 0; step < side; ++step) {
    clear(matrices, of_columns.scales, step);
    if (step + 1 < side) clear(across, of_rows.scales, step);
  }
  const DType real_dtype = real_math_dtype(matrices.dtype);
  const Array nothing = zeros(matrices.launcher(), {matrices.size(0), 2 * side}, real_dtype),
              couplings = zeros(matrices.launcher(), nothing.shape, real_dtype),
              pairs = couplings.unflatten(1, side, 2);
  copy(pairs.select(2, 0), diagonal(matrices));
  copy(pairs.select(2, 1).slice(1, 0, side - 1), diagonal(across));
  const auto [values, vectors] = solve_tridiagonal(nothing, couplings);
  if (left.exists()) {
    const Array both = split_vectors(vectors.slice(2, 0, side));
    embed(right, both.select(1, 0), of_rows, 1);
    embed(left, both.select(1, 1), of_columns);
  }
  return values.slice(1, 0, side);
}

// Tall matrices are first made square, since QR does most of its work in products.
Array singular_values(const Array& left, const Array& right, const Array& matrices) {
  const int64_t side = matrices.size(2);
  if (side <= kLeaf || matrices.size(1) < 2 * side) return through_bidiagonal(left, right, matrices);
  const Array scales = empty_scales(matrices, side), square = empty_matrices(matrices, side, side),
              inner = left.exists() ? empty_matrices(matrices, side, side) : Array();
  qr_factor(matrices, scales);
  Domain each(square);
  each.map({square}, [r = each.element(leading(matrices, side, side)), i = each.coordinate(1),
                      j = each.coordinate(2)] { return select(i <= j, r, 0); });
  Array values = through_bidiagonal(inner, right, square);
  if (left.exists()) embed(left, inner, {matrices, scales});
  return values;
}

}  // namespace

void eigh(const Output& values, const Output& vectors, const Output& info, const Array& matrices) {
  const int64_t side = matrices.size(1);
  expect(side <= kMostTrips, kTooLarge);
  const Normalized normalized(matrices, true);
  const Array& work = normalized.matrices;
  const Reflectors reflectors = {work.slice(1, 1).slice(2, 0, side - 1), empty_scales(work, side - 1)};
  for (int64_t step = 0; step + 1 < side; ++step) {
    const Array vector = work.select(2, step).slice(1, step + 1);
    make_reflector(vector, reflectors.scales.select(1, step));
    reflect_both_sides(corner(work, step + 1, step + 1), vector, reflectors.scales.slice(1, step, step + 1));
  }
  const Eigensystem found =
      solve_tridiagonal(real_parts(diagonal(work)), real_parts(diagonal(reflectors.vectors)));
  normalized.restore_values(values, found.values, false);
  // LAPACK has a formula for two rows, and fails to converge on more.
  normalized.report(info, side > 2, side > 2);
  if (!vectors.exists()) return;
  copy(vectors, found.vectors);
  reflect(vectors.slice(1, 1), reflectors);
  normalized.restore_vectors(vectors);
}

void svd(const Output& left, const Output& values, const Output& right, const Output& info,
         const Array& matrices) {
  const auto turned = [](const Array& array) { return array.exists() ? transposed(array) : array; };
  if (matrices.size(1) < matrices.size(2))
    return svd(turned(right), values, turned(left), info, transposed(matrices));
  expect(2 * matrices.size(2) <= kMostTrips, kTooLarge);
  const Normalized normalized(matrices, false);
  normalized.restore_values(values, singular_values(left, turned(right), normalized.matrices), true);
  // PyTorch reads this as "the matrix contained non-finite values".
  normalized.report(info, -4, 0);
  if (!left.exists()) return;
  normalized.restore_vectors(left);
  normalized.restore_vectors(right);
}

}  // namespace anygpu::ops
