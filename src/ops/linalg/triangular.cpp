#include "ops/linalg/matrices.h"

// Triangular systems, and Cholesky's factorization.
namespace anygpu::ops {
namespace {

// A thread for each right-hand side.
void substitute_forward(const Array& sides, const Array& lower, bool is_unit) {
  Domain each(sides.select(1, 0));
  const auto solve = [a = InputMatrix(each, lower), x = OutputMatrix(each, sides), j = each.coordinate(1),
                      rows = each.word(sides.size(1)), unit = each.flag(is_unit)] {
    loop(rows, [&](Value i) {
      Variable rest(x(i, j));
      loop(i, [&](Value k) { rest = fma(-a(i, k), x(k, j), rest); });
      x.store(i, j, select(unit, rest, divide(rest, a(i, i))));
    });
  };
  each.map({}, Function::looping(solve, sides.size(1) * sides.size(1) / 2));
}

// A thread for each block, which starts at row `first` of its matrix.
void cholesky_leaf(const Array& blocks, const Output& info, int64_t first) {
  const int64_t side = blocks.size(1);
  Domain each(info);
  const auto factor = [a = OutputMatrix(each, blocks), rows = each.word(side), done = each.word(first),
                       earlier = each.element(info)] {
    Variable failure(earlier);
    loop(rows, [&](Value j) {
      const auto rest = [&](Value i) {
        Variable sum(a(i, j));
        loop(j, [&](Value k) { sum = fma(-a(i, k), conj(a(j, k)), sum); });
        return Value(sum);
      };
      const Value square = real(rest(j)), root = sqrt(square);
      failure = first_failure(failure, !less(like(square, 0), square), done + j);
      a.store(j, j, convert(root, a.memory.type()));
      loop(j + 1, rows, 1, [&](Value i) { a.store(i, j, over_real(rest(i), root)); });
    });
    return Value(failure);
  };
  each.map({info}, Function::looping(factor, side * side * side / 6));
}

// The panel's columns reach from the diagonal to the last row.
void cholesky_panel(const Array& panel, const Output& info, int64_t first) {
  const int64_t width = panel.size(2);
  if (width <= kLeaf) {
    const Array top = panel.slice(1, 0, width);
    cholesky_leaf(top, info, first);
    if (panel.size(1) > width) substitute_forward(transposed(panel.slice(1, width)), conjugated(top), false);
    return;
  }
  const int64_t half = first_half(width);
  const Array below = panel.slice(1, half).slice(2, 0, half), rest = corner(panel, half, half);
  cholesky_panel(panel.slice(2, 0, half), info, first);
  subtract_product(rest, below, conjugated(transposed(below.slice(1, 0, width - half))));
  cholesky_panel(rest, info, first + half);
}

}  // namespace

void solve_triangular(const Output& sides, const Triangle& triangle) {
  const auto& [matrices, is_upper, is_unit] = triangle;
  const int64_t side = sides.size(1);
  if (sides.count() == 0) return;
  if (side <= kLeaf) {
    return is_upper ? substitute_forward(sides.flip(1), matrices.flip(1).flip(2), is_unit)
                    : substitute_forward(sides, matrices, is_unit);
  }
  using Span = std::pair<int64_t, int64_t>;
  Span early = {0, first_half(side)}, late = {first_half(side), side};
  if (is_upper) std::swap(early, late);
  const auto rows = [](const Array& array, Span span) { return array.slice(1, span.first, span.second); };
  const auto block = [&](Span down, Span across) {
    return rows(triangle.matrices, down).slice(2, across.first, across.second);
  };
  solve_triangular(rows(sides, early), {block(early, early), is_upper, is_unit});
  subtract_product(rows(sides, late), block(late, early), rows(sides, early));
  solve_triangular(rows(sides, late), {block(late, late), is_upper, is_unit});
}

void cholesky(const Output& matrices, const Output& info) {
  fill(info);
  cholesky_panel(matrices, info, 0);
}

}  // namespace anygpu::ops
