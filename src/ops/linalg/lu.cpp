#include "ops/linalg/matrices.h"

// Gaussian elimination with partial pivoting.
namespace anygpu::ops {
namespace {

// Takes row `step` out of `row`, up to column `end`, and stores the multiplier. A zero pivot divides nothing.
// With fma, the rounding of a multiplier would survive, and most singular matrices would get no zero pivot.
void eliminate(const OutputMatrix& a, Value row, Value step, Value end) {
  const Value pivot = a(step, step), x = a(row, step);
  const Value multiplier = select(is_zero(pivot), x, divide(x, pivot));
  a.store(row, step, multiplier);
  loop(step + 1, end, 1, [&](Value j) { a.store(row, j, a(row, j) - multiplier * a(step, j)); });
}

// Exchanges row `step` with the one before `end` that is largest in that column, and returns its number.
Value bring_largest(std::vector<Values>& rows, uint32_t step, Value end) {
  Value best = u32(step), largest = taxicab(rows[step][step]);
  for (uint32_t i = step + 1; i < rows.size(); ++i) {
    const Value size = taxicab(rows[i][step]), wins = i < end && less(largest, size);
    best = select(wins, i, best);
    largest = select(wins, size, largest);
  }
  const Values displaced = rows[step];
  for (uint32_t i = step + 1; i < rows.size(); ++i) {
    for (size_t j = 0; j < rows.size(); ++j) {
      rows[step][j] = select(best == i, rows[i][j], rows[step][j]);
      rows[i][j] = select(best == i, displaced[j], rows[i][j]);
    }
  }
  return best;
}

struct Elimination {
  // A thread for each matrix.
  void factor_small() const {
    Domain each(info);
    const auto factor = [a = OutputMatrix(each, matrices), chosen = OutputMatrix(each, pivots),
                         rows = each.word(matrices.size(1)), columns = each.word(matrices.size(2)),
                         searches = each.flag(exchanges_rows)] {
      Variable failure(constant(Type::I32, 0));
      loop(min(rows, columns), [&](Value step) {
        Variable best(step);
        loop(step + 1, select(searches, rows, step), 1,
             [&](Value i) { best = select(less(taxicab(a(best, step)), taxicab(a(i, step))), i, best); });
        chosen.store(step, 0, as_stored(best + 1));
        loop(columns, [&](Value j) { a.exchange_rows(step, best, j); });
        failure = first_failure(failure, is_zero(a(step, step)), step);
        loop(step + 1, rows, 1, [&](Value i) { eliminate(a, i, step, columns); });
      });
      return Value(failure);
    };
    each.map({info}, Function::looping(factor, matrices.size(1) * matrices.size(2) * pivots.size(1) / 2));
  }

  // The same in registers, for a matrix that is no larger than `side`.
  void factor_tiny(uint8_t side) const {
    Domain each(info);
    const auto factor = [a = OutputMatrix(each, matrices), chosen = OutputMatrix(each, pivots),
                         rows = each.word(matrices.size(1)), columns = each.word(matrices.size(2)),
                         searches = each.flag(exchanges_rows), side] {
      std::vector<Values> held(side);
      for (uint32_t n = 0; n < side * side; ++n)
        held[n / side].push_back(a(min(u32(n / side), rows - 1), min(u32(n % side), columns - 1)));
      Value failure = constant(Type::I32, 0);
      for (uint32_t step = 0; step < side; ++step) {
        const Value is_real = step < min(rows, columns);
        const Value best = bring_largest(held, step, select(is_real && searches, rows, 0));
        when(is_real, [&] { chosen.store(u32(step), 0, as_stored(best + 1)); });
        failure = first_failure(failure, is_real && is_zero(held[step][step]), u32(step));
        for (uint32_t i = step + 1; i < side; ++i) {
          Value& multiplier = held[i][step];
          multiplier = select(is_zero(held[step][step]), multiplier, divide(multiplier, held[step][step]));
          for (uint32_t j = step + 1; j < side; ++j) held[i][j] = held[i][j] - multiplier * held[step][j];
        }
      }
      for (uint32_t n = 0; n < side * side; ++n)
        when(n / side < rows && n % side < columns,
             [&] { a.store(u32(n / side), u32(n % side), held[n / side][n % side]); });
      return failure;
    };
    each.map({info}, Function::looping(factor, int64_t{side} * side));
  }

  // Chooses a pivot and brings it up. Whole rows are exchanged at once, so no block has any to catch up on.
  void bring_pivot(int64_t step) const {
    const Array column = matrices.select(2, step).slice(1, step, exchanges_rows ? INT64_MAX : step + 1),
                chosen = pivots.select(1, step);
    Domain search(column), finish(info);
    search.reduce(
        only_axis(1), {chosen, info},
        [x = search.element(column), i = search.coordinate(1, step)] { return Values{taxicab(x), i}; },
        {Fold::ArgMax, real_type(column.type())},
        finish.with([earlier = finish.add(Operand::element(info.spread(only_axis(1), 2))),
                     now = finish.word(step)](Value largest, Value row) {
          return Values{row + 1, first_failure(earlier, is_zero(largest), now)};
        }));
    Domain each(matrices.select(1, 0));
    each.map({},
             [a = OutputMatrix(each, matrices), row = each.element(chosen.unsqueeze(1)),
              j = each.coordinate(1), now = each.word(step)] { a.exchange_rows(now, as_index(row) - 1, j); });
  }

  // How many rows and columns of a panel from row `first` a thread of one group can hold. No columns if it
  // cannot.
  std::pair<int64_t, int64_t> held_panel(int64_t first) const {
    const ProductTuning& tuning = matrices.launcher().target().tuning.products;
    const int64_t words = std::max(tuning.register_sums, tuning.matrix_sums) * 4 / size_of(matrices.dtype);
    const uint64_t needed = ceil_div(matrices.size(1) - first, kThreads);
    const auto rows = static_cast<int64_t>(std::clamp<uint64_t>(std::bit_ceil(needed), 2, 16));
    const int64_t columns = std::min(words / rows, kLeaf);
    return {rows, exchanges_rows && std::cmp_less_equal(needed, rows) && columns >= 4 ? columns : 0};
  }

  // A group for each matrix. A row stays with its thread and only changes its number. Its columns rotate, so
  // that the one to eliminate is always the first.
  void factor_panel(int64_t first, int64_t end) const {
    const auto [held_rows, held_columns] = held_panel(first);
    Domain each(info);
    const auto factor = [a = OutputMatrix(each, corner(matrices, first, first)),
                         chosen = OutputMatrix(each, pivots), report = OutputMatrix(each, info.unsqueeze(1)),
                         rows = each.word(matrices.size(1) - first), columns = each.word(end - first),
                         done = each.word(first), count = static_cast<uint8_t>(held_rows),
                         width = static_cast<uint8_t>(held_columns)] {
      const Reducer largest = {Fold::ArgMax, real_type(a.memory.type())};
      std::vector<Variables> held;
      Variables numbers(Values(count, u32(0)));
      for (uint32_t n = 0; n < count; ++n) {
        numbers[n] = thread_id() + n * kThreads;
        Values row;
        for (uint32_t j = 0; j < width; ++j)
          row.push_back(a(min(numbers[n], rows - 1), min(u32(j), columns - 1)));
        held.emplace_back(row);
      }
      const Shared pivot_row(a.memory.type(), 2 * width);
      Variable failure(report(u32(0)));
      loop(u32(width), [&](Value step) {
        Variables best(largest.identity());
        for (uint32_t n = 0; n < count; ++n) {
          when(numbers[n] >= step && numbers[n] < rows,
               [&] { best = largest.combine(best, largest.lift({taxicab(held[n][0]), numbers[n]})); });
        }
        butterfly(best, 1, u32(kThreads),
                  [&](Value, const Values& theirs) { best = largest.combine(best, theirs); });
        const Value is_real = step < columns, winner = select(is_real, largest.result(best)[1], step),
                    side = step % 2 * width;
        for (uint32_t n = 0; n < count; ++n) {
          when(numbers[n] == winner, [&] {
            for (uint32_t j = 0; j < width; ++j) pivot_row.store(side + j, held[n][j]);
          });
          numbers[n] = select(numbers[n] == winner, step, select(numbers[n] == step, winner, numbers[n]));
        }
        barrier();
        const Value pivot = pivot_row.load(side);
        failure = first_failure(failure, is_real && is_zero(pivot), done + step);
        when(is_real && thread_id() == 0,
             [&] { chosen.store(done + step, 0, as_stored(done + winner + 1)); });
        for (uint32_t n = 0; n < count; ++n) {
          const Values row = held[n];
          const Value changes = is_real && numbers[n] > step;
          const Value multiplier = choose(
              changes && !is_zero(pivot), [&] { return divide(row[0], pivot); }, [&] { return row[0]; });
          for (uint32_t j = 1; j < width; ++j)
            held[n][j - 1] =
                select(changes && step + j < width, row[j] - multiplier * pivot_row.load(side + j), row[j]);
          held[n][width - 1] = multiplier;
        }
      });
      for (uint32_t n = 0; n < count; ++n) {
        for (uint32_t j = 0; j < width; ++j)
          when(numbers[n] < rows && j < columns, [&] { a.store(numbers[n], j, held[n][j]); });
      }
      when(thread_id() == 0, [&] { report.store(u32(0), 0, failure); });
    };
    map_groups(each.launcher, each.shape, each.with(Function::looping(factor, held_columns)));

    Domain others(matrices.launcher(), {matrices.size(0), matrices.size(2) - (end - first)});
    const auto catch_up = [a = OutputMatrix(others, matrices), chosen = InputMatrix(others, pivots),
                           n = others.coordinate(1), begin = others.word(first), last = others.word(end)] {
      loop(begin, last, 1, [&](Value step) {
        a.exchange_rows(step, as_index(chosen(step)) - 1, select(n < begin, n, n + last - begin));
      });
    };
    others.map({}, Function::looping(catch_up, end - first));
  }

  // Brings columns [middle, end) up to date with the finished columns [first, middle).
  void update(int64_t first, int64_t middle, int64_t end) const {
    const Array finished = matrices.slice(2, first, middle), waiting = matrices.slice(2, middle, end),
                upper = waiting.slice(1, first, middle);
    solve_triangular(upper, {.matrices = finished.slice(1, first, middle), .is_unit = true});
    if (middle < matrices.size(1))
      subtract_product(waiting.slice(1, middle), finished.slice(1, middle), upper);
  }

  void factor_columns(int64_t first, int64_t end) const {
    const int64_t widest = held_panel(first).second;
    if (end - first <= widest) return factor_panel(first, end);
    if (end - first > kLeaf || widest > 0) {
      const int64_t middle = first + (end - first > kLeaf ? first_half(end - first) : widest);
      factor_columns(first, middle);
      update(first, middle, end);
      return factor_columns(middle, end);
    }
    for (int64_t step = first; step < end; ++step) {
      bring_pivot(step);
      Domain each(matrices.select(2, 0).slice(1, step + 1));
      const auto clear = [a = OutputMatrix(each, matrices), i = each.coordinate(1, step + 1),
                          now = each.word(step), last = each.word(end)] { eliminate(a, i, now, last); };
      each.map({}, Function::looping(clear, end - step));
    }
  }

  Array matrices, pivots, info;
  bool exchanges_rows;
};

// A thread follows each row through the exchanges.
Array follow_rows(const Array& pivots, int64_t rows, bool backwards) {
  const Array places = empty(pivots.launcher(), {pivots.size(0), rows}, DType::I32);
  Domain all(places);
  all.map({places}, [i = all.coordinate(1)] { return i; });
  for (int64_t done = 0; done < pivots.size(1); done += kMostTrips) {
    const int64_t count = std::min(pivots.size(1) - done, kMostTrips);
    Domain each(places);
    const auto follow = [start = each.element(places), chosen = InputMatrix(each, pivots),
                         first = each.word(backwards ? pivots.size(1) - 1 - done : done),
                         direction = each.word(backwards ? -1 : 1), trips = each.word(count),
                         size = each.word(rows),
                         bad = each.check("pivot {index} is out of range: pivots are from 1 to {size}")] {
      Variable place(as_index(start));
      loop(trips, [&](Value trip) {
        const Value step = first + trip * direction, pivot = chosen(step),
                    is_bad = as_index(pivot) - 1 >= size;
        const Value other = select(is_bad, step, as_index(pivot) - 1);
        bad.fail_if(is_bad, convert(pivot, Type::I64), size);
        place = select(place == step, other, select(place == other, step, place));
      });
      return Value(place);
    };
    each.map({places}, Function::looping(follow, count));
  }
  return places;
}

}  // namespace

void lu_factor(const Output& matrices, const Output& pivots, const Output& info, bool exchanges_rows) {
  const Elimination elimination = {matrices, pivots, info, exchanges_rows};
  const int64_t side = std::max(matrices.size(1), matrices.size(2)), padded = side <= 4 ? 4 : 8;
  // Its kernel is slow to compile, which only a large batch repays.
  if (side <= padded && pivots.count() > 0 && matrices.size(0) >= kThreads && matrices.dtype == DType::F32 &&
      padded * padded <= matrices.launcher().target().tuning.products.register_sums)
    return elimination.factor_tiny(padded);
  if (side <= kLeaf) return elimination.factor_small();
  fill(info);
  elimination.factor_columns(0, pivots.size(1));
  elimination.update(0, pivots.size(1), matrices.size(2));
}

Array row_sources(const Array& pivots, int64_t rows) { return follow_rows(pivots, rows, true); }
Array row_destinations(const Array& pivots, int64_t rows) { return follow_rows(pivots, rows, false); }

void lu_solve(const Output& sides, const Array& factors, const Array& pivots, bool is_transposed) {
  const Triangle lower = {.matrices = factors, .is_unit = true},
                 upper = {.matrices = factors, .is_upper = true};
  if (is_transposed) {
    solve_triangular(sides, transposed(upper));
    solve_triangular(sides, transposed(lower));
    permute_rows(sides, row_destinations(pivots, sides.size(1)));
  } else {
    permute_rows(sides, row_sources(pivots, sides.size(1)));
    solve_triangular(sides, lower);
    solve_triangular(sides, upper);
  }
}

}  // namespace anygpu::ops
