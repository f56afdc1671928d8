#include "ops/domain.h"
#include "ops/sorting.h"

// A merge sort, since whole rows are too long to be keys.
namespace anygpu::ops {
namespace {

// Runs of this length are sorted by counting, which saves the shortest merges.
constexpr uint32_t kFirstRun = 32;
// Two rows are compared whole for each place that a search probes.
constexpr int64_t kWidestRow = kMostTrips / kFirstRun;

// Whether the element at a place goes before the thread's own. The flag says who wins a tie.
using GoesBefore = std::function<Value(Value place, Value wins_tie)>;

// Merges runs of length `run` in pairs along the last axis, or with 0, makes the first runs.
struct Pass {
  Pass(Domain& each, int64_t run)
      : place(each.coordinate(each.shape.size() - 1)),
        run(each.word(run)),
        length(each.word(each.shape.back())) {}

  Value next_place(const GoesBefore& goes_before) const {
    const auto counted = [&] {
      const Value first = place & ~(kFirstRun - 1);
      Variable rank(first);
      loop(first, min(first + kFirstRun, length), 1,
           [&](Value i) { rank = rank + convert(goes_before(i, i < place), Type::U32); });
      return Value(rank);
    };
    const auto merged = [&] {
      const Value own = place & ~(run - 1), other = min(own ^ run, length);
      const Value rank = partition_point(other, other + min(run, length - other),
                                         [&](Value i) { return goes_before(i, (place & run) != 0); });
      return (own & ~run) + (place - own) + (rank - other);
    };
    return choose(run == 0, counted, merged);
  }

  Input place, run, length;
};

void for_each_pass(int64_t length, const std::function<void(int64_t run)>& pass) {
  expect(length <= INT32_MAX, "it sorts at most 2^31 - 1 elements in a row");
  pass(0);
  for (int64_t run = kFirstRun; run < length; run *= 2) pass(run);
}

struct Matrix {
  Matrix(Domain& each, const Array& matrix)
      : elements(each.table(matrix)), width(each.word(matrix.size(1))) {}

  Value row_precedes(Value row, Value other, Value wins_tie) const {
    Variable column(u32(0)), before(wins_tie);
    repeat([&] {
      break_unless(column < width);
      const Value x = elements.load(row * width + column), y = elements.load(other * width + column);
      const Value decided = precedes(x, y) || precedes(y, x);
      before = select(decided, precedes(x, y), before);
      column = select(decided, width, column + 1);
    });
    return before;
  }

  Table elements;
  Input width;
};

// A narrower matrix whose rows have the same order: each piece of a row becomes its rank among all pieces.
Array ranks_of_pieces(const Array& matrix) {
  const int64_t rows = matrix.size(0), count = ceil_div(matrix.size(1), kWidestRow),
                width = ceil_div(matrix.size(1), count);
  const Array padded = zeros(matrix.launcher(), {rows, count * width}, matrix.dtype);
  copy(padded.slice(1, 0, matrix.size(1)), matrix);
  const Array pieces = padded.reshape({rows * count, width}), order = order_of_rows(pieces),
              ranks = empty_like(order);
  Domain each(ranks);
  const Matrix all(each, pieces);
  const auto rank = [=, sorted = each.table(order), own = each.coordinate(0),
                     length = each.word(order.count())] {
    return partition_point(u32(0), length, [&](Value i) {
      return all.row_precedes(bitcast(sorted.load(i), Type::U32), own, constant(Type::Bool, 0));
    });
  };
  each.map({ranks}, Function::looping(rank, kFirstRun * width));
  return ranks.reshape({rows, count});
}

}  // namespace

Array order_of_rows(const Array& matrix) {
  if (matrix.size(1) > kWidestRow) return order_of_rows(ranks_of_pieces(matrix));
  Array order = empty(matrix.launcher(), {matrix.size(0)}, DType::I32);
  for_each_pass(matrix.size(0), [&](int64_t run) {
    const Array next = empty_like(order);
    Domain each(order);
    const Matrix all(each, matrix);
    const auto move = [=, from = each.table(order), to = each.output_table(next), pass = Pass(each, run)] {
      const auto row_at = [&](Value i) { return select(pass.run == 0, i, bitcast(from.load(i), Type::U32)); };
      const Value own = row_at(pass.place);
      to.store(pass.next_place(
                   [&](Value i, Value wins_tie) { return all.row_precedes(row_at(i), own, wins_tie); }),
               bitcast(own, Type::I32));
    };
    each.map({}, Function::looping(move, kFirstRun * matrix.size(1)));
    order = next;
  });
  return order;
}

}  // namespace anygpu::ops
