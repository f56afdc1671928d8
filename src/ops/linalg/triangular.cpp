#include "ops/linalg/matrices.h"

// Triangular systems, and Cholesky's factorization.
namespace anygpu::ops {
namespace {

// A square block in a group's registers. A thread holds a few rows of one column.
struct HeldBlock {
  HeldBlock(uint32_t side, const std::function<Value(Value, Value)>& element)
      : side(side), column(thread_id() % side), elements([&] {
          Values all;
          for (uint32_t i = 0; i < count(); ++i) all.push_back(element(row(i), column));
          return all;
        }()) {}

  uint32_t count() const { return side * side / kThreads; }
  Value row(uint32_t i) const { return thread_id() / side + i * (kThreads / side); }
  // In shared memory.
  Value slot(Value row, Value column) const { return row * (side + 1) + column; }
  // The thread's element of a row, if it holds one.
  Value in_row(Value wanted) {
    Value found = elements[0];
    for (uint32_t i = 1; i < count(); ++i) found = select(row(i) == wanted, elements[i], found);
    return found;
  }

  uint32_t side;
  Value column;
  Variables elements;
};

// A group for each square of the right-hand sides. Each finished row is taken out of those below it.
void substitute_in_groups(const Array& sides, const Array& lower, bool is_unit) {
  const int64_t side = group_side(sides);
  Domain each(sides.launcher(), {sides.size(0), ceil_div(sides.size(2), side)});
  const auto solve = [a = InputMatrix(each, lower), x = OutputMatrix(each, sides),
                      first = each.position({0, side}), rows = each.word(sides.size(1)),
                      columns = each.word(sides.size(2)), unit = each.flag(is_unit),
                      side = static_cast<uint8_t>(side)] {
    const auto exists = [&](Value i, Value j) { return i < rows && first + j < columns; };
    HeldBlock block(side, [&](Value i, Value j) { return x(min(i, rows - 1), min(first + j, columns - 1)); });
    const Shared triangle(a.memory.type(), side * (side + 1)), solved(a.memory.type(), side * (side + 1));
    for (uint32_t i = 0; i < block.count(); ++i)
      triangle.store(block.slot(block.row(i), block.column),
                     a(min(block.row(i), rows - 1), min(block.column, rows - 1)));
    barrier();
    loop(rows, [&](Value k) {
      when(k % (kThreads / side) == block.row(0), [&] {
        const Value rest = block.in_row(k);
        solved.store(block.slot(k, block.column),
                     select(unit, rest, divide(rest, triangle.load(block.slot(k, k)))));
      });
      barrier();
      const Value known = solved.load(block.slot(k, block.column));
      for (uint32_t i = 0; i < block.count(); ++i)
        block.elements[i] = fma(-triangle.load(block.slot(block.row(i), k)), known, block.elements[i]);
    });
    for (uint32_t i = 0; i < block.count(); ++i) {
      when(exists(block.row(i), block.column), [&] {
        x.store(block.row(i), first + block.column, solved.load(block.slot(block.row(i), block.column)));
      });
    }
  };
  map_groups(each.launcher, each.shape, each.with(Function::looping(solve, sides.size(1))));
}

// The same for each matrix's block, a column at a time.
void cholesky_in_groups(const Array& blocks, const Output& info, int64_t first) {
  Domain each(info);
  const auto factor = [a = OutputMatrix(each, blocks), rows = each.word(blocks.size(1)),
                       done = each.word(first), report = OutputMatrix(each, info.unsqueeze(1)),
                       side = static_cast<uint8_t>(group_side(blocks))] {
    // It holds the transpose, so that neighbouring threads have a column.
    HeldBlock block(side, [&](Value j, Value i) { return a(min(i, rows - 1), min(j, rows - 1)); });
    const Shared updated(a.memory.type(), side * (side + 1)), finished(a.memory.type(), side * (side + 1));
    const Value i = block.column;
    Variable failure(report(u32(0)));
    loop(rows, [&](Value k) {
      when(k % (kThreads / side) == block.row(0), [&] { updated.store(block.slot(k, i), block.in_row(k)); });
      barrier();
      const Value square = real(updated.load(block.slot(k, k)));
      failure = first_failure(failure, !less(like(square, 0), square), done + k);
      when(block.row(0) == 0, [&] {
        const Value root = sqrt(square), x = select(i == k, convert(root, a.memory.type()),
                                                    over_real(updated.load(block.slot(k, i)), root));
        finished.store(block.slot(k, i), x);
        when(i >= k && i < rows, [&] { a.store(i, k, x); });
      });
      barrier();
      for (uint32_t n = 0; n < block.count(); ++n)
        block.elements[n] = fma(-finished.load(block.slot(k, i)),
                                conj(finished.load(block.slot(k, block.row(n)))), block.elements[n]);
    });
    when(thread_id() == 0, [&] { report.store(u32(0), 0, failure); });
  };
  map_groups(each.launcher, each.shape, each.with(Function::looping(factor, blocks.size(1))));
}

int64_t largest_leaf(const Array& matrices) { return std::max(group_side(matrices), kLeaf); }

// A thread for each right-hand side, unless the matrices are few.
void substitute_forward(const Array& sides, const Array& lower, bool is_unit) {
  if (sides.size(1) > kLeaf / 2 && group_side(sides) > 0) return substitute_in_groups(sides, lower, is_unit);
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
  if (side > kLeaf / 2 && group_side(blocks) > 0) return cholesky_in_groups(blocks, info, first);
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
  if (width <= largest_leaf(panel)) {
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
  if (side <= largest_leaf(sides)) {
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
