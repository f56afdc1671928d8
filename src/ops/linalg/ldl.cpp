#include "ops/linalg/matrices.h"

// L D L^T, or L D L^H, where D has blocks of one or two rows. Each column gets the same launches, and a
// matrix sits out the second column of a block. Unlike LU's, an exchange leaves the columns before it alone.
namespace anygpu::ops {
namespace {

// A matrix of which only the lower triangle is stored.
struct Symmetric {
  Value mirrored(Value x) const { return is_hermitian ? conj(x) : x; }
  Value operator()(Value i, Value j) const {
    const Value x = lower(max(i, j), min(i, j));
    return select(i == j, is_hermitian ? convert(real(x), x.type()) : x, select(j < i, x, mirrored(x)));
  }

  InputMatrix lower;
  bool is_hermitian;
};

// Solves [a, above; below, d] x = y, scaled by the off-diagonal elements, which are the largest.
std::array<Value, 2> solve_pair(Value a, Value above, Value below, Value d, Value y0, Value y1) {
  const Value first = divide(a, above), second = divide(d, below), top = divide(y0, above),
              bottom = divide(y1, below), determinant = first * second - 1;
  return {divide(second * top - bottom, determinant), divide(first * bottom - top, determinant)};
}

// The matrix that is left at column `step`, after that column's exchange. A block of 0 rows is no step.
struct Exchanged {
  Value operator()(Value i, Value j) const { return a(source(i), source(j)); }
  Value source(Value i) const {
    const Value last = step + convert(block == 2, Type::U32), other = as_index(partner);
    return select(i == last, other, select(i == other, last, i));
  }

  Symmetric a;
  Input step, block, partner;
};

class BunchKaufman {
 public:
  BunchKaufman(Array factors, Array pivots, Array info, bool is_hermitian)
      : factors_(std::move(factors)),
        pivots_(std::move(pivots)),
        info_(std::move(info)),
        is_hermitian_(is_hermitian) {}

  void run() {
    copy(rest_, factors_);
    fill(info_);
    for (int64_t step = 0; step < side_; ++step) {
      choose_pivot(step);
      store_columns(step);
      update_rest(step);
      std::swap(rest_, next_);
    }
  }

 private:
  Symmetric rest(Domain& each) const { return {{each, rest_}, is_hermitian_}; }
  Exchanged exchanged(Domain& each, int64_t step) const {
    const auto each_matrix = [&](const Array& list) {
      return each.element(each.shape.size() == 3 ? list.unsqueeze(2) : list);
    };
    return {rest(each), each.word(step), each_matrix(blocks_), each_matrix(partners_)};
  }

  // The largest element off the diagonal of a column, from row `step` on, and its row.
  std::array<Array, 2> largest_in(const Array& column, int64_t step) const {
    const Array size = empty_like(blocks_, real_math_dtype(rest_.dtype)), row = empty_like(blocks_);
    Domain all(rest_.select(2, 0).slice(1, step));
    all.reduce(only_axis(1), {size, row},
               [a = rest(all), i = all.coordinate(1, step), j = all.element(column)] {
                 return Values{select(i == as_index(j), 0, taxicab(a(i, as_index(j)))), i};
               },
               {Fold::ArgMax, size.type()});
    return {size, row};
  }

  void choose_pivot(int64_t step) const {
    const auto [column_top, rival_row] = largest_in({step, DType::I32}, step);
    const Array row_top = largest_in(rival_row, step)[0], info = info_.unsqueeze(1);
    Domain each(blocks_);
    each.map({blocks_, partners_, info},
             [a = rest(each), chosen = OutputMatrix(each, pivots_), k = each.word(step),
              before = each.element(blocks_), earlier = each.element(info), column = each.element(column_top),
              row = each.element(row_top), found = each.element(rival_row)] {
               const double alpha = (1 + std::sqrt(17.0)) / 8;
               const Value own = taxicab(a(k, k)), rival = as_index(found), sits_out = before == 2;
               const Value fails = is_nan(own) || (is_zero(own) && is_zero(column));
               const Value stays = fails || rival == k || less_equal(column * alpha, own) ||
                                   less_equal(column * alpha * divide(column, row), own);
               const Value is_pair = !stays && !less_equal(row * alpha, taxicab(a(rival, rival)));
               const Value partner = select(stays || sits_out, k, rival), pivot = as_stored(partner + 1);
               when(!sits_out, [&] {
                 chosen.store(k, 0, negate_if(is_pair, pivot));
                 when(is_pair, [&] { chosen.store(k + 1, 0, -pivot); });
               });
               return Values{select(sits_out, 0, select(is_pair, u32(2), 1)), partner,
                             first_failure(earlier, fails && !sits_out, k)};
             });
  }

  void store_columns(int64_t step) const {
    Domain each(rest_.select(2, 0).slice(1, step));
    each.map(
        {}, [a = exchanged(each, step), out = OutputMatrix(each, factors_), i = each.coordinate(1, step)] {
          const Value k = a.step, x = a(i, k), pivot = a(k, k);
          when(a.block == 1, [&] { out.store(i, k, select(i == k || is_zero(pivot), x, divide(x, pivot))); });
          when(a.block == 2, [&] {
            const Value y = a(i, k + 1), is_in_block = i <= k + 1;
            const auto [first, second] = solve_pair(pivot, a(k + 1, k), a(k, k + 1), a(k + 1, k + 1), x, y);
            out.store(i, k, select(is_in_block, x, first));
            when(i != k, [&] { out.store(i, k + 1, select(is_in_block, y, second)); });
          });
        });
  }

  void update_rest(int64_t step) const {
    const Array out = corner(next_, step + 1, step + 1);
    Domain each(out);
    each.map({out}, [a = exchanged(each, step), lower = InputMatrix(each, factors_),
                     i = each.coordinate(1, step + 1), j = each.coordinate(2, step + 1)] {
      Variable x(a(i, j));
      loop(a.step, a.step + as_index(a.block), 1, [&](Value k) { x = x - lower(i, k) * a(k, j); });
      return Value(x);
    });
  }

  Array factors_, pivots_, info_;
  bool is_hermitian_;
  int64_t side_ = factors_.size(1);
  Array rest_ = empty_matrices(factors_, side_, side_), next_ = empty_matrices(factors_, side_, side_);
  // Of the current column: the rows of its block, and the row that is exchanged with the block's last.
  Array blocks_ = zeros(factors_.launcher(), {factors_.size(0), 1}, DType::I32),
        partners_ = empty_like(blocks_);
};

// A thread for each matrix turns the pivots into LU's, and marks the first row of each block of two.
void read_pivots(const Output& exchanges, const Output& starts_pair, const Array& pivots) {
  Domain each(pivots.select(1, 0));
  const auto read = [chosen = InputMatrix(each, pivots), out = OutputMatrix(each, exchanges),
                     marks = OutputMatrix(each, starts_pair), count = each.word(pivots.size(1)),
                     bad = each.check("pivot {index} is out of range: pivots are from 1 to {size}")] {
    Variable is_second(constant(Type::Bool, 0));
    loop(count, [&](Value k) {
      const Value pivot = chosen(k), is_first = pivot < 0 && !is_second;
      const Value is_bad = as_index(abs(pivot)) - 1 >= count || (is_first && k + 1 == count);
      bad.fail_if(is_bad, convert(pivot, Type::I64), count);
      out.store(k, 0, select(is_bad || is_first, as_stored(k + 1), abs(pivot)));
      marks.store(k, 0, convert(is_first && !is_bad, Type::I32));
      is_second = is_first;
    });
  };
  each.map({}, Function::looping(read, pivots.size(1)));
}

// L with all the exchanges applied, and without the elements of D below the diagonal.
Array true_lower(const Array& factors, const Array& exchanges, const Array& starts_pair) {
  const int64_t side = factors.size(1);
  const Array lower = empty_matrices(factors, side, side);
  copy(lower, factors);
  Domain each(exchanges);
  const auto catch_up = [a = OutputMatrix(each, lower), chosen = InputMatrix(each, exchanges),
                         j = each.coordinate(1), pair = each.element(starts_pair), count = each.word(side)] {
    when(pair != 0, [&] { a.store(j + 1, j, like(a(j, j), 0)); });
    loop(j + 1 + as_index(pair), count, 1, [&](Value k) { a.exchange_rows(k, as_index(chosen(k)) - 1, j); });
  };
  each.map({}, Function::looping(catch_up, side));
  return lower;
}

// The thread of a block's first row solves all of the block.
void solve_blocks(const Array& sides, const Array& factors, const Array& starts_pair, bool is_hermitian) {
  Domain each(sides);
  each.map({}, [x = OutputMatrix(each, sides), d = Symmetric{{each, factors}, is_hermitian},
                marks = InputMatrix(each, starts_pair), i = each.coordinate(1), j = each.coordinate(2)] {
    const Value is_first = marks(i) != 0, is_second = i != 0 && marks(max(i, 1) - 1) != 0;
    when(!is_first && !is_second, [&] { x.store(i, j, divide(x(i, j), d(i, i))); });
    when(is_first, [&] {
      const auto [first, second] =
          solve_pair(d(i, i), d(i, i + 1), d(i + 1, i), d(i + 1, i + 1), x(i, j), x(i + 1, j));
      x.store(i, j, first);
      x.store(i + 1, j, second);
    });
  });
}

}  // namespace

void ldl_factor(const Output& matrices, const Output& pivots, const Output& info, bool is_hermitian) {
  BunchKaufman(matrices, pivots, info, is_hermitian).run();
}

void ldl_solve(const Output& sides, const Array& factors, const Array& pivots, bool is_hermitian) {
  const int64_t side = factors.size(1);
  expect(side <= kMostTrips, "the matrix is too large for one thread to pass over its pivots");
  const Array exchanges = empty_like(pivots), starts_pair = empty_like(pivots);
  read_pivots(exchanges, starts_pair, pivots);
  const Array lower = true_lower(factors, exchanges, starts_pair);
  permute_rows(sides, row_sources(exchanges, side));
  solve_triangular(sides, {.matrices = lower, .is_unit = true});
  solve_blocks(sides, factors, starts_pair, is_hermitian);
  solve_triangular(sides, {transposed(is_hermitian ? conjugated(lower) : lower), true, true});
  permute_rows(sides, row_destinations(exchanges, side));
}

}  // namespace anygpu::ops
